// The same bits on every CPU. It switches the reduction kernels, which a user's program cannot reach.
#include <hwy/targets.h>

#include "algorithms/reduce/targets.h"
#include "testing/conformance/numerics.h"

namespace collectives::test {
namespace {

TEST_P(Numerics, SameBitsOnEverySimdTarget) {
  if (!GetParam().traits.has_cpu_precision) GTEST_SKIP() << "This backend does not reduce on the CPU.";
  on_every_rank([](Rank& self) {
    const std::vector targets = detail::simd_targets();
    const auto run_on = [&](const detail::SimdTarget& target, bool with_large) {
      SCOPED_TRACE(target.name);
      hwy::SetSupportedTargetsForTest(target.bit);
      EXPECT_EQ(detail::simd_target_in_use(), target.name);
      std::vector digests = reduce_everything(self, all_types, Values::special, false);
      const std::vector rounded = reduce_everything(self, float_types, Values::rounded, with_large);
      digests.insert(digests.end(), rounded.begin(), rounded.end());
      return digests;
    };
    const std::vector best = run_on(targets[0], false);
    for (const detail::SimdTarget& target : std::span(targets).subspan(1))
      EXPECT_EQ(run_on(target, false), best);
    // From the end, so that even two ranks include the one that is least like the others.
    const std::size_t own = (self.rank + targets.size() - 1) % targets.size();
    expect_same_on_every_rank(self, run_on(targets[own], true));
  });
}

}  // namespace
}  // namespace collectives::test
