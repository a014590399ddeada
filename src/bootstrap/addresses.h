// Which addresses a rank offers, and in which order another rank tries them. No single address serves every
// peer: hosts have several networks, and some addresses, such as docker0's, are on every host.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bootstrap/host.h"
#include "net/address.h"

namespace collectives::detail {

/// More would only make a failure slower, and every rank holds every rank's.
inline constexpr std::size_t most_offered_addresses = 16;

/// This machine's addresses, and the user's choice among them.
class Interfaces {
 public:
  /// `pattern` is COLLECTIVES_SOCKET_IFNAME, or empty. Throws invalid_argument if it selects nothing.
  explicit Interfaces(const std::string& pattern, std::vector<InterfaceAddress> all = interface_addresses());

  /// Those that another machine may be able to reach. The interface that has the address `first` leads.
  std::vector<std::string> offer(const std::string& first = {}) const;
  /// Fills in the identity's addresses from the two ends of its connection to the store.
  void describe(Identity& identity, const std::string& own_address, const std::string& store_address) const;

  /// Orders another machine's `addresses` for this one: those on the subnet of `own_address` come first.
  /// Those that this machine has too are dropped, unless no other is left.
  void order_for_dialling(std::vector<std::string>& addresses, const std::string& own_address) const;
  /// Whether the address is on one of this machine's subnets.
  bool is_neighbour(const std::string& address) const;

 private:
  std::vector<InterfaceAddress> all_;
  std::vector<InterfaceAddress> selected_;
  bool user_chose_;
};

/// For each rank, where the rank `self` may reach it, best first. No list is empty. The first in `self`'s own
/// list is the best for a backend that publishes a single address.
std::vector<std::vector<std::string>> choose_addresses(std::span<const Identity> ranks, int self,
                                                       const Interfaces& interfaces);

}  // namespace collectives::detail
