// The ways in which a rank gets hold of its world's store, starting it if that falls to this rank.
#pragma once

#include <collectives/store.h>

#include <memory>
#include <string>

#include "base/config.h"
#include "bootstrap/launcher_env.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/server.h"

namespace collectives::detail {

struct StoreLink {
  std::shared_ptr<StoreServer> server;  ///< Null unless this rank hosts it.
  std::shared_ptr<StoreClient> client;
};

[[noreturn]] void throw_port_taken(const StoreAddress& address, std::string_view evidence);

/// The store at the launch's own address.
StoreLink find_store(const Launch& launch, const Config& config, TimePoint deadline);

/// A single-use store whose address rank 0 posts in someone else's store.
class PostedStore {
 public:
  /// `network` is this rank's Identity::network. `likely_address` is tried first if rank 0 has it.
  PostedStore(Store& board, const std::string& world_name, std::string network, std::string likely_address);

  StoreLink find(const Launch& launch, const Config& config, TimePoint deadline);
  /// Whether another process has posted over what this one posted.
  bool overwritten();

 private:
  StoreLink host(bool one_host, const Config& config, TimePoint deadline);
  std::shared_ptr<StoreClient> follow(const std::string& text, const Config& config,
                                      TimePoint deadline) const;

  Store& board_;
  std::string key_;
  std::string network_;
  std::string likely_address_;
  std::string posted_;
};

}  // namespace collectives::detail
