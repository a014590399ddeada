#include "bootstrap/published_store.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "base/errors.h"
#include "base/text.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

constexpr std::string_view published_format = "collectives-2";
/// A caller's store may not cope with a timeout of many years.
constexpr Milliseconds longest_outer_read = std::chrono::minutes(1);
/// The bounds on the wait at a port that takes connections. It may be a busy store, or another program that
/// has got the port of an earlier world's store.
constexpr Milliseconds shortest_greeting = std::chrono::seconds(2);
constexpr Milliseconds longest_greeting = std::chrono::seconds(10);

}  // namespace

std::string PublishedAddress::text() const {
  return fmt::format("{} {} {} {} {}", published_format, ticket, network, port, fmt::join(addresses, " "));
}

PublishedAddress PublishedAddress::parse(const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  PublishedAddress parsed;
  std::string format;
  words >> format >> parsed.ticket >> parsed.network >> parsed.port;
  const bool complete = words && format == published_format;
  parsed.addresses.assign(std::istream_iterator<std::string>(words), {});
  if (!complete || parsed.addresses.size() > most_offered_addresses ||
      !std::ranges::all_of(parsed.addresses, is_numeric_address)) {
    throw_error(ErrorCode::unavailable, "the published address is not one that this version can read");
  }
  return parsed;
}

PublishedStore::PublishedStore(Store& outer, const Interfaces& interfaces, Options options)
    : outer_(outer),
      interfaces_(interfaces),
      options_(std::move(options)),
      key_("collectives/store/" + options_.world_name) {}

StoreHandle PublishedStore::find(const LaunchInfo& launch, const StoreAccess& access) {
  if (launch.rank == 0) return host(launch.one_host, access);
  // The key may be left from an earlier world, so it is read again until it leads to a store that admits us.
  std::string failure = "it has published no address";
  const Retry retry(access.deadline);
  do {
    const auto text =
        outer_.get(key_, std::clamp(time_left(access.deadline), Milliseconds(1), longest_outer_read));
    if (!text) continue;
    try {
      return {nullptr, connect(PublishedAddress::parse(*text), access)};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      failure = error.what();
    }
  } while (retry.pause());
  throw_rank_zero_missing(failure);
}

std::vector<StoreAddress> PublishedStore::addresses(TimePoint deadline) {
  std::optional<std::string> text;
  for (const Retry retry(deadline);
       !(text = outer_.get(key_, std::clamp(time_left(deadline), Milliseconds(1), longest_outer_read)));) {
    if (!retry.pause()) throw_rank_zero_missing("it has published no address");
  }
  const PublishedAddress published = PublishedAddress::parse(*text);
  std::vector<StoreAddress> found;
  for (std::string& host : best_first(published)) found.push_back({std::move(host), published.port});
  return found;
}

bool PublishedStore::overwritten() {
  return !published_.empty() && outer_.get(key_, std::chrono::seconds(2)).value_or(published_) != published_;
}

StoreHandle PublishedStore::host(bool one_host, const StoreAccess& access) {
  PublishedAddress own{.ticket = random_hex(8), .network = options_.network};
  if (!one_host) own.addresses = interfaces_.offer(route_to_outer_store().own_address);
  auto server = std::make_shared<StoreServer>(StoreServerOptions{.scope = tcp_scope(own.addresses.empty()),
                                                                 .secret = access.secret,
                                                                 .ticket = own.ticket,
                                                                 .logger = access.logger});
  own.port = server->port();
  auto client = std::make_shared<StoreClient>(StoreAddress{.host = loopback_address, .port = own.port},
                                              access.secret, access.deadline);
  published_ = own.text();
  outer_.set(key_, published_);
  return {std::move(server), std::move(client)};
}

std::shared_ptr<StoreClient> PublishedStore::connect(const PublishedAddress& published,
                                                     const StoreAccess& access) const {
  // An address may lead to another job's store, so a refusal counts only if no other address works.
  std::optional<Error> refusal;
  std::string failures;
  for (const std::string& address : best_first(published)) {
    try {
      const Milliseconds limit = std::clamp(time_left(access.deadline), shortest_greeting, longest_greeting);
      return StoreClient::connect_once({.host = address, .port = published.port, .ticket = published.ticket},
                                       access.secret, deadline_after(limit));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable && !refusal) refusal = error;
      failures += fmt::format("{}{}", failures.empty() ? "" : "; ", error.what());
    }
    if (Clock::now() >= access.deadline) break;
  }
  throw refusal.value_or(Error(ErrorCode::unavailable, failures));
}

PublishedStore::Route PublishedStore::route_to_outer_store() const {
  Route route;
  try {
    if (!options_.outer_host.empty()) route.outer_address = resolve_host(options_.outer_host).at(0);
    if (!route.outer_address.empty() && !is_loopback(route.outer_address))
      route.own_address = source_address_for(route.outer_address);
  } catch (const Error&) {
    // Best effort: the outer store's host is only a hint.
  }
  return route;
}

std::vector<std::string> PublishedStore::best_first(const PublishedAddress& published) const {
  if (published.network == options_.network || published.addresses.empty()) return {loopback_address};
  std::vector<std::string> addresses = published.addresses;
  const Route route = route_to_outer_store();
  std::ranges::stable_partition(addresses,
                                [this](const auto& other) { return interfaces_.is_neighbour(other); });
  interfaces_.order_for_dialling(addresses, route.own_address);
  std::ranges::stable_partition(addresses, [&](const auto& other) { return other == route.outer_address; });
  return addresses;
}

}  // namespace collectives::detail
