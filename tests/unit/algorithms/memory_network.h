// Runs the network's algorithms on many ranks in one thread, and counts what each rank does.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "algorithms/peers.h"

namespace collectives::test {

struct RankCounts {
  /// Bytes, by peer.
  std::map<int, std::size_t> sent;
  std::map<int, std::size_t> received;
  int rounds = 0;
};

using RankBody = std::function<void(const detail::Peers&)>;

/// Runs `body` as each rank, on fibers. The streams buffer nothing, and a byte moves only while both ends
/// wait, so memory that is reused too early gives wrong data. The test fails if the ranks deadlock.
std::vector<RankCounts> run_in_memory(int ranks, const RankBody& body);

/// Runs `body` as each rank in turn, and moves no data, so all ranks can use the same buffers. It suits
/// algorithms whose steps do not depend on what arrives. The test fails unless each stream's two ends agree
/// on its length.
std::vector<RankCounts> run_without_data(int ranks, const RankBody& body);

}  // namespace collectives::test
