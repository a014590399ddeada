#include "bootstrap/find_store.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "bootstrap/store/protocol.h"
#include "net/retry.h"

namespace collectives::detail {
namespace {

/// How long an address may stay silent before it is taken for something other than a live store.
constexpr Milliseconds patience = std::chrono::seconds(2);

/// What holds the address may be the store of an earlier world of this job, which serves as well, or may be
/// closing. The store of another job refuses rank 0 at the rendezvous.
StoreHandle host_or_share(const LaunchInfo& launch, const StoreAccess& access) {
  // The address may be `localhost` here and a real one elsewhere, or a proxy's, so it limits no interface.
  StoreServerOptions options{.scope = tcp_scope(launch.one_host),
                             .port = launch.store.port,
                             .local_socket = launch.store.local_socket,
                             .secret = access.secret,
                             .guarded_prefix = std::string(launch.port_is_given ? join_prefix : ""),
                             .waits_for_duplicates = launch.job.empty(),
                             .logger = access.logger};
  StoreAddress here = launch.store;
  if (!here.local_socket.empty()) options.scope = StoreServerOptions::Scope::local_socket;
  if (!launch.one_host) here.host = "localhost";

  for (const Retry retry(std::min(access.deadline, deadline_after(patience)));;) {
    if (auto server = start_unless_taken(options)) {
      return {std::move(server), std::make_shared<StoreClient>(here, access.secret, access.deadline)};
    }
    try {
      return {nullptr, StoreClient::connect_once(here, access.secret, deadline_after(patience))};
    } catch (const Error& error) {
      if (error.code() == ErrorCode::invalid_argument) throw_port_taken(launch.store, foreign_store);
      if (error.code() != ErrorCode::unavailable) throw;
      if (retry.pause()) continue;
      throw_port_taken(launch.store, error.what());
    }
  }
}

}  // namespace

std::shared_ptr<StoreServer> start_unless_taken(const StoreServerOptions& options) {
  try {
    return std::make_shared<StoreServer>(options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return nullptr;
  }
}

void throw_port_taken(const StoreAddress& address, std::string_view evidence) {
  throw Error(
      ErrorCode::unavailable,
      fmt::format("rank 0 cannot listen at {}, which another program is using ({}). Choose another port.",
                  to_string(address), evidence),
      {0});
}

void throw_rank_zero_missing(std::string_view reason) {
  throw Error(ErrorCode::timeout, fmt::format("rank 0 did not start the store in time ({})", reason), {0});
}

StoreHandle find_store(const LaunchInfo& launch, const StoreAccess& access) {
  const bool rank_zero_hosts = launch.store_host == StoreHost::rank_zero;
  if (rank_zero_hosts && launch.rank == 0) return host_or_share(launch, access);
  try {
    return {nullptr, std::make_shared<StoreClient>(launch.store, access.secret, access.deadline)};
  } catch (const Error& error) {
    if (rank_zero_hosts && error.code() == ErrorCode::timeout) throw_rank_zero_missing(error.what());
    throw;
  }
}

}  // namespace collectives::detail
