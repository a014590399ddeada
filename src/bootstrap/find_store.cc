#include "bootstrap/find_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/store/protocol.h"
#include "net/address.h"
#include "net/retry.h"

namespace collectives::detail {
namespace {

using Scope = StoreServerOptions::Scope;

/// How long an address may stay silent before it is taken for something other than a live store.
constexpr Milliseconds patience = std::chrono::seconds(2);
/// A caller's store may not cope with a timeout of many years.
constexpr Milliseconds longest_read = std::chrono::minutes(1);

/// Where a single-use store is. It is posted as words of ASCII, so that any store can hold it.
struct Posting {
  static constexpr std::string_view format = "collectives-1";
  /// Stands for a token that the user gave every rank, which is never posted.
  static constexpr std::string_view own_token = "-";

  std::string ticket{};
  std::string token{};
  std::string network{};
  std::uint16_t port = 0;
  std::vector<std::string> addresses{};

  std::string text() const {
    return fmt::format("{} {} {} {} {} {}", format, ticket, token, network, port, fmt::join(addresses, " "));
  }

  static Posting parse(const std::string& text) {
    std::istringstream words(text);
    words.imbue(std::locale::classic());
    Posting posting;
    std::string first;
    words >> first >> posting.ticket >> posting.token >> posting.network >> posting.port;
    if (!words || first != format) {
      throw_error(ErrorCode::unavailable, "the posted address is not one that this version can read");
    }
    posting.addresses.assign(std::istream_iterator<std::string>(words), {});
    return posting;
  }
};

[[noreturn]] void throw_rank_zero_missing(std::string_view reason) {
  throw Error(ErrorCode::timeout, fmt::format("rank 0 did not start the store in time ({})", reason), {0});
}

std::shared_ptr<StoreServer> start_unless_taken(const StoreServerOptions& options) {
  try {
    return std::make_shared<StoreServer>(options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return nullptr;
  }
}

/// What holds the address may be the store of an earlier world of this job, which serves as well, or may be
/// closing. The store of another job refuses rank 0 at the meeting.
StoreLink host_or_share(const Launch& launch, const std::string& token, TimePoint deadline) {
  StoreServerOptions options{.scope = launch.one_host ? Scope::loopback : Scope::all_interfaces,
                             .port = launch.store.port,
                             .local_socket = launch.store.local_socket,
                             .token = token,
                             .guarded_prefix = std::string(launch.port_is_given ? opening_prefix : ""),
                             .waits_for_rivals = launch.job.empty()};
  StoreAddress here = launch.store;
  if (!here.local_socket.empty()) options.scope = Scope::local_socket;
  if (!launch.one_host) here.host = "localhost";

  for (const Retry retry(std::min(deadline, deadline_after(patience)));;) {
    if (auto server = start_unless_taken(options)) {
      return {std::move(server), std::make_shared<StoreClient>(here, token, deadline)};
    }
    try {
      return {nullptr, StoreClient::connect_once(here, token, deadline_after(patience))};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      if (retry.pause()) continue;
      throw_port_taken(launch.store, error.what());
    }
  }
}

}  // namespace

void throw_port_taken(const StoreAddress& address, std::string_view evidence) {
  throw Error(
      ErrorCode::unavailable,
      fmt::format("rank 0 cannot listen at {}, which another program is using ({}). Choose another port.",
                  to_string(address), evidence),
      {0});
}

StoreLink find_store(const Launch& launch, const Config& config, TimePoint deadline) {
  const bool rank_zero_hosts = launch.store_host == StoreHost::rank_zero;
  if (rank_zero_hosts && launch.rank == 0) return host_or_share(launch, config.token, deadline);
  try {
    return {nullptr, std::make_shared<StoreClient>(launch.store, config.token, deadline)};
  } catch (const Error& error) {
    if (rank_zero_hosts && error.code() == ErrorCode::timeout) throw_rank_zero_missing(error.what());
    throw;
  }
}

PostedStore::PostedStore(Store& board, const std::string& world_name, std::string network,
                         std::string likely_address)
    : board_(board),
      key_("collectives/store/" + world_name),
      network_(std::move(network)),
      likely_address_(std::move(likely_address)) {}

StoreLink PostedStore::find(const Launch& launch, const Config& config, TimePoint deadline) {
  if (launch.rank == 0) return host(launch.one_host, config, deadline);
  // The key may be left from an earlier world, so it is read again until it leads to a store that admits us.
  std::string failure = "it has posted no address";
  const Retry retry(deadline);
  do {
    const auto posting = board_.get(key_, std::clamp(time_left(deadline), Milliseconds(1), longest_read));
    if (!posting) continue;
    try {
      return {nullptr, follow(*posting, config, deadline)};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      failure = error.what();
    }
  } while (retry.pause());
  throw_rank_zero_missing(failure);
}

bool PostedStore::overwritten() {
  return !posted_.empty() && board_.get(key_, patience).value_or(posted_) != posted_;
}

StoreLink PostedStore::host(bool one_host, const Config& config, TimePoint deadline) {
  const bool fresh_token = config.token.empty();
  const std::string token = fresh_token ? random_hex(16) : config.token;
  Posting posting{.ticket = random_hex(8),
                  .token = fresh_token ? token : std::string(Posting::own_token),
                  .network = network_};
  if (!one_host) {
    for (const auto& [interface, address] : interface_addresses()) {
      const bool chosen = config.interface_name.empty() || interface == config.interface_name;
      if (chosen && !is_loopback(address)) posting.addresses.push_back(address);
    }
  }
  auto server = std::make_shared<StoreServer>(
      StoreServerOptions{.scope = posting.addresses.empty() ? Scope::loopback : Scope::all_interfaces,
                         .token = token,
                         .ticket = posting.ticket});
  posting.port = server->port();
  auto client = std::make_shared<StoreClient>(StoreAddress{.host = loopback_address, .port = posting.port},
                                              token, deadline);
  posted_ = posting.text();
  board_.set(key_, posted_);
  return {std::move(server), std::move(client)};
}

std::shared_ptr<StoreClient> PostedStore::follow(const std::string& text, const Config& config,
                                                 TimePoint deadline) const {
  Posting posting = Posting::parse(text);
  if (posting.network == network_ || posting.addresses.empty()) posting.addresses = {loopback_address};
  std::ranges::stable_partition(posting.addresses,
                                [this](const std::string& address) { return address == likely_address_; });
  const std::string& token = posting.token == Posting::own_token ? config.token : posting.token;
  std::string failures;
  for (const std::string& address : posting.addresses) {
    try {
      return StoreClient::connect_once({.host = address, .port = posting.port, .ticket = posting.ticket},
                                       token, deadline_after(patience));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      failures += fmt::format("{}{}", failures.empty() ? "" : "; ", error.what());
    }
    if (Clock::now() >= deadline) break;
  }
  throw Error(ErrorCode::unavailable, failures);
}

}  // namespace collectives::detail
