#pragma once

#include <memory>
#include <vector>

#include "control/roster.h"
#include "control/watch.h"

namespace collectives::detail {

/// The memory from Communicator::allocate_shared(). In each allocation every rank of the host has a
/// region of its own, which the others map for reading. Ranks here are the roster's.
class SharedRegions {
 public:
  /// Where some bytes lie in their owner's region.
  struct Location {
    static constexpr std::uint64_t nothing = 0;    ///< There are no bytes.
    static constexpr std::uint64_t elsewhere = 1;  ///< They are in ordinary memory.

    std::uint64_t allocation = nothing;
    std::uint64_t offset = 0;
  };

  /// Every rank of the roster calls it. The result points to this rank's region, and owns all mappings.
  std::shared_ptr<std::byte> allocate(std::size_t bytes, const Roster& roster, Watch& watch);

  /// The same on all ranks.
  bool ever_used() const noexcept { return next_number_ != first_number; }
  Location locate(Bytes bytes) const;
  /// A location in `owner`'s region, kept mapped by the result. Null if this rank has dropped that memory.
  std::shared_ptr<const std::byte> view(int owner, Location location) const;

 private:
  static constexpr std::uint64_t first_number = 2;

  struct Allocation {
    std::uint64_t number;
    Bytes own;
    std::weak_ptr<std::vector<Mapping>> regions;
  };

  std::uint64_t next_number_ = first_number;
  std::vector<Allocation> allocations_;
};

}  // namespace collectives::detail
