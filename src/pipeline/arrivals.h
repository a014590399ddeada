#pragma once

#include <collectives/group.h>

#include <array>
#include <cstddef>
#include <optional>

namespace collectives::detail {

/// Lets neighbours on one host see, through shared memory, how many of their exchanges the other has reached.
/// A stage waits for about as long as its neighbour computes, and a transfer would sleep through that and
/// wake late. So the stage watches the count, and starts the transfer when it will not have to wait. This is
/// only a hint: nothing depends on it but speed.
class Arrivals {
 public:
  /// The first rank's results come from the rank before it in the ring.
  enum class Channel { previous, next, results };

  /// A collective.
  void connect(GroupCoordinator& group);

  /// Both ends call this once for each exchange.
  void arrive(Channel channel) noexcept;
  /// Returns once the other end has arrived too, or when it is time to sleep instead.
  void await(Channel channel) const;

 private:
  std::optional<ProcessGroup> group_;
  SharedMemory own_;
  /// The previous rank's counts and the next one's. Null for a rank on another host, and where spinning would
  /// delay other ranks.
  std::array<const std::byte*, 2> neighbours_{};
};

}  // namespace collectives::detail
