#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "net/connection.h"

namespace collectives::detail {

/// A world's connections for data, as its control plane sees them. The plane keeps them for as long as the
/// world lasts, and calls them on its thread, without its lock. Ranks here are plane ranks.
class DataNetwork {
 public:
  virtual ~DataNetwork() = default;

  /// The outcome of Connector::connect(), at either end.
  virtual void on_connection(int /*peer*/, Connection /*connection*/) {}
  virtual void on_no_connection(int /*peer*/, const std::string& /*why*/) {}
  /// A MessageKind::channel_address.
  virtual void on_address(int /*peer*/, std::string_view /*address*/) {}

  virtual void tick() = 0;
  /// The ranks that this one's data does not seem to reach.
  virtual std::vector<int> unreachable_peers() = 0;
  /// About when data last came from the rank. Any thread may ask.
  virtual TimePoint last_arrival(int peer) = 0;
  /// Whether closing now would lose nothing that was sent. This one is called on the thread that ends the
  /// world.
  virtual bool can_close() = 0;
};

}  // namespace collectives::detail
