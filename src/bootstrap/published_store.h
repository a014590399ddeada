// A single-use store whose address rank 0 publishes in an outer store: torchrun's, or the caller's.
#pragma once

#include <collectives/store.h>

#include <string>
#include <vector>

#include "bootstrap/addresses.h"
#include "bootstrap/find_store.h"

namespace collectives::detail {

/// It is published as words of ASCII, so that any store can hold it. None of it is secret.
struct PublishedAddress {
  std::string ticket{};
  /// Rank 0's Identity::network.
  std::string network{};
  std::uint16_t port = 0;
  /// Numeric.
  std::vector<std::string> addresses{};

  std::string text() const;
  /// Throws `unavailable`.
  static PublishedAddress parse(const std::string& text);
};

class PublishedStore {
 public:
  struct Options {
    std::string world_name{};
    /// This rank's Identity::network.
    std::string network{};
    /// The name or address of the outer store's host, if it is known. Its network is tried first.
    std::string outer_host{};
  };

  PublishedStore(Store& outer, const Interfaces& interfaces, Options options);

  StoreHandle find(const LaunchInfo& launch, const StoreAccess& access);
  /// Where rank 0 has said that the store is, best first, for a newcomer.
  std::vector<StoreAddress> addresses(TimePoint deadline);
  /// Whether another process has published over what this one published.
  bool overwritten();

 private:
  /// Empty where unknown.
  struct Route {
    std::string own_address;
    std::string outer_address;
  };

  Route route_to_outer_store() const;
  StoreHandle host(bool one_host, const StoreAccess& access);
  std::shared_ptr<StoreClient> connect(const PublishedAddress& published, const StoreAccess& access) const;
  std::vector<std::string> best_first(const PublishedAddress& published) const;

  Store& outer_;
  const Interfaces& interfaces_;
  Options options_;
  std::string key_;
  std::string published_;
};

}  // namespace collectives::detail
