#pragma once

#include "base/memory.h"

namespace collectives::detail {

/// All that an algorithm knows of the network: an ordered stream of bytes to and from each other rank.
///
/// send() and receive() only take note, and the waits move everything that was noted, together. The memory
/// must stay in place until then. The streams have no boundaries, so one send may fill several receives.
/// Empty spans are passed over, and open no connection. A wait throws if the group fails.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void send(int peer, Bytes bytes) = 0;
  virtual void receive(int peer, MutableBytes bytes) = 0;
  /// Returns once every receive is full. Sends may be unfinished.
  virtual void await_receives() = 0;
  /// Ends a round: every receive is full, and the memory of every send is free again.
  virtual void await_all() = 0;
};

}  // namespace collectives::detail
