#pragma once

#include <collectives/group.h>

#include <array>
#include <cstdint>

#include "base/memory.h"
#include "control/team.h"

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
  void connect(const GroupCoordinator& group);

  /// Both ends call this once for each exchange.
  void arrive(Channel channel) noexcept;
  /// Returns once the other end has arrived too, or when it is time to sleep instead.
  void await(Channel channel) const noexcept;

 private:
  const Team* team_ = nullptr;
  Mapping own_;
  /// The previous rank's and the next one's. Empty for a rank on another host.
  std::array<Mapping, 2> neighbours_;
};

}  // namespace collectives::detail
