// Times the calls for trainers beside what their users would otherwise do. docs/performance.md has the
// results.
#include "launch/program.h"
#include "modes.h"

namespace collectives::bench {
namespace {

constexpr std::string_view usage = R"(Usage: collectives run -n N -- training_bench [options]
  --mode M     tokens: TokenExchange beside counts, a permutation and all_to_all_v (the default)
               quantized: a quantized all_reduce beside an exact one
  --rounds R   how many are timed, for the largest size (default 21)
)";

bool run(detail::Flags& flags) {
  std::size_t mode = 0;
  int rounds = 21;
  while (flags.next()) {
    if (flags.is("--mode")) {
      mode = flags.choice(std::to_array<std::string_view>({"tokens", "quantized"}));
    } else if (flags.is("--rounds")) {
      rounds = static_cast<int>(flags.number(1, 100'000));
    } else {
      flags.refuse();
    }
  }
  GroupCoordinator world = init({.device = Device::cpu()});
  if (world.is_first_rank()) fmt::print("{} ranks on {}\n", world.size(), world.cpu_group().backend_name());
  (mode == 0 ? time_tokens : time_quantized)(world, rounds);
  return true;
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("training_bench", bench::usage, argc, argv, bench::run);
}
