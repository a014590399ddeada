// The states that the tests of checkpoints save, and the ways in which they lose ranks.
#pragma once

#include <collectives/checkpoint.h>
#include <collectives/testing.h>

#include <cstring>

#include "checkpoint/place.h"

namespace collectives::checkpoint::test {

using collectives::testing::run_ranks;

/// Each rank's has other names and sizes, and rank 1 has none. Rank 0's is the largest, about `scale` bytes.
struct Sample {
  Sample(int world_rank, std::uint64_t saved_version, std::size_t scale = 3000)
      : rank(world_rank),
        version(saved_version),
        bytes(random_data(version * 100 + rank, scale / (rank + 1) + version)),
        floats(static_cast<std::size_t>(rank), static_cast<float>(version)) {}

  std::vector<NamedBuffer> buffers() const {
    if (rank == 1) return {};
    return {{"bytes", bytes}, {"floats of " + std::to_string(rank), floats}, {"", {}}};
  }

  bool is_in(const SavedState& state) const {
    return state.version() == version &&
           std::ranges::equal(state.buffers(), buffers(), [](const auto& a, const auto& b) {
             return a.name == b.name && a.data.type() == b.data.type() && a.data.count() == b.data.count() &&
                    (a.data.count() == 0 ||
                     std::memcmp(a.data.data(), b.data.data(), a.data.size_bytes()) == 0);
           });
  }

  int rank;
  std::uint64_t version;
  Data bytes;
  std::vector<float> floats;
};

inline int my_rank() { return collectives::testing::rank(); }

template <class Saver>
void save_sample(Saver& saver, std::uint64_t version, std::size_t scale = 3000) {
  saver.save(version, Sample(my_rank(), version, scale).buffers());
}

/// `inherited` is what this rank must have got besides its own.
inline void expect_restored(const std::optional<Restored>& restored, std::uint64_t version,
                            const std::vector<int>& inherited, std::size_t scale = 3000) {
  ASSERT_TRUE(restored.has_value());
  EXPECT_TRUE(Sample(my_rank(), version, scale).is_in(restored->own))
      << "version " << restored->own.version();
  ASSERT_TRUE(restored->inherited.size() == inherited.size()) << restored->inherited.size();
  for (const int lost : inherited)
    EXPECT_TRUE(Sample(lost, version, scale).is_in(restored->inherited.at(lost))) << lost;
}

/// `ranks` on the world rank `heir`, and nothing elsewhere.
inline std::vector<int> at_heir(int heir, const std::vector<int>& ranks) {
  return my_rank() == heir ? ranks : std::vector<int>();
}

}  // namespace collectives::checkpoint::test
