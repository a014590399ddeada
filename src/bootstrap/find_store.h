// The store at a launch's own address, which the rank starts if that falls to it.
#pragma once

#include <memory>
#include <string>

#include "bootstrap/launcher_env.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/server.h"

namespace collectives::detail {

struct StoreHandle {
  std::shared_ptr<StoreServer> server;  ///< Null unless this rank hosts it.
  std::shared_ptr<StoreClient> client;
};

/// What it takes to start a store or to enter one.
struct StoreAccess {
  std::string secret;
  TimePoint deadline;
  Logger logger;
};

[[noreturn]] void throw_port_taken(const StoreAddress& address, std::string_view evidence);
[[noreturn]] void throw_rank_zero_missing(std::string_view reason);

/// Null if the port or name is in use.
std::shared_ptr<StoreServer> start_unless_taken(const StoreServerOptions& options);

StoreHandle find_store(const LaunchInfo& launch, const StoreAccess& access);

}  // namespace collectives::detail
