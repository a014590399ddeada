#include "bootstrap/addresses.h"

#include <algorithm>

namespace collectives::detail {
namespace {

using Addresses = std::vector<std::string>;

bool has_address(const Addresses& addresses, const std::string& address) {
  return std::ranges::find(addresses, address) != addresses.end();
}

/// A rank that reached the store over loopback cannot tell which of its networks connects the hosts.
/// `witness` is on another machine, and reached the store over that network.
void order_by_witness(Addresses& addresses, const Identity& witness, bool user_chose) {
  const auto likeness = [&](const std::string& address) {
    constexpr int best = 256;
    constexpr int shortest_prefix = 8;
    if (address == witness.store_address) return best;
    if (has_address(witness.addresses, address)) return -1;
    const int bits = common_prefix_bits(address, witness.addresses.front());
    return bits < shortest_prefix ? 0 : bits;
  };
  std::ranges::stable_sort(addresses, std::greater(), likeness);
  // Behind address translation, the address that the witness dialled is on no interface.
  if (!user_chose && !has_address(addresses, witness.store_address))
    addresses.push_back(witness.store_address);
}

/// The same on all ranks.
std::vector<Addresses> order_offers(std::span<const Identity> ranks) {
  // One of two witnesses on different machines is remote for any rank.
  std::vector<const Identity*> witnesses;
  for (const Identity& rank : ranks) {
    if (witnesses.size() == 2 || rank.store_address.empty() || rank.addresses.empty()) continue;
    if (witnesses.empty() || witnesses.front()->network != rank.network) witnesses.push_back(&rank);
  }
  std::vector<Addresses> offers;
  offers.reserve(ranks.size());
  for (const Identity& rank : ranks) {
    Addresses& offer = offers.emplace_back(rank.addresses);
    const auto witness = std::ranges::find_if(
        witnesses, [&](const Identity* other) { return other->network != rank.network; });
    if (rank.knows_best_address == 0 && witness != witnesses.end())
      order_by_witness(offer, **witness, rank.user_chose_interfaces != 0);
    if (offer.empty()) offer.emplace_back(loopback_address);
  }
  return offers;
}

/// Gloo connects only addresses of one family, so the first addresses share one where they can.
void lead_with_one_family(std::vector<Addresses>& offers) {
  const bool first_is_ipv6 = is_ipv6(offers.front().front());
  for (const bool ipv6 : {first_is_ipv6, !first_is_ipv6}) {
    const auto find = [ipv6](Addresses& offer) { return std::ranges::find(offer, ipv6, is_ipv6); };
    if (std::ranges::any_of(offers, [&](Addresses& offer) { return find(offer) == offer.end(); })) continue;
    for (Addresses& offer : offers) std::rotate(offer.begin(), find(offer), find(offer) + 1);
    return;
  }
}

}  // namespace

Interfaces::Interfaces(const std::string& pattern, std::vector<InterfaceAddress> all)
    : all_(std::move(all)),
      selected_(pattern.empty() ? all_ : select_interfaces(pattern, all_)),
      user_chose_(!pattern.empty()) {
  std::erase_if(selected_, [](const InterfaceAddress& entry) { return is_loopback(entry.address); });
}

std::vector<std::string> Interfaces::offer(const std::string& first) const {
  std::vector<InterfaceAddress> entries = selected_;
  if (const auto used = std::ranges::find(selected_, first, &InterfaceAddress::address);
      used != selected_.end()) {
    std::ranges::stable_partition(entries,
                                  [&](const auto& entry) { return entry.interface == used->interface; });
  }
  Addresses addresses;
  if (!user_chose_ && !first.empty()) addresses.push_back(first);
  for (const InterfaceAddress& entry : entries) {
    if (addresses.size() < most_offered_addresses && !has_address(addresses, entry.address)) {
      addresses.push_back(entry.address);
    }
  }
  return addresses;
}

void Interfaces::describe(Identity& identity, const std::string& own_address,
                          const std::string& store_address) const {
  const bool has_route = !own_address.empty() && !is_loopback(own_address);
  const auto on_first = [this](const auto& entry) { return entry.interface == selected_.front().interface; };
  const bool chose_one = user_chose_ && !selected_.empty() && std::ranges::all_of(selected_, on_first);
  identity.addresses = offer(has_route ? own_address : "");
  identity.store_address = has_route ? store_address : "";
  identity.user_chose_interfaces = user_chose_ ? 1 : 0;
  identity.knows_best_address = has_route || chose_one ? 1 : 0;
}

void Interfaces::order_for_dialling(std::vector<std::string>& addresses,
                                    const std::string& own_address) const {
  if (addresses.size() < 2) return;
  const auto is_own = [this](const std::string& address) {
    return std::ranges::find(all_, address, &InterfaceAddress::address) != all_.end();
  };
  if (!std::ranges::all_of(addresses, is_own)) std::erase_if(addresses, is_own);
  const auto own = std::ranges::find(all_, own_address, &InterfaceAddress::address);
  if (own == all_.end()) return;
  std::ranges::stable_partition(addresses,
                                [&](const std::string& other) { return own->shares_subnet_with(other); });
}

bool Interfaces::is_neighbour(const std::string& address) const {
  return std::ranges::any_of(all_,
                             [&](const InterfaceAddress& own) { return own.shares_subnet_with(address); });
}

std::vector<std::vector<std::string>> choose_addresses(std::span<const Identity> ranks, int self,
                                                       const Interfaces& interfaces) {
  if (is_one_network(ranks)) return {ranks.size(), Addresses{loopback_address}};
  std::vector<Addresses> offers = order_offers(ranks);
  lead_with_one_family(offers);
  const auto own = static_cast<std::size_t>(self);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].network != ranks[own].network)
      interfaces.order_for_dialling(offers[rank], offers[own].front());
  }
  return offers;
}

}  // namespace collectives::detail
