#include "net/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

struct BinaryAddress {
  explicit BinaryAddress(const std::string& text) {
    const bool ipv6 = is_ipv6(text);
    if (::inet_pton(ipv6 ? AF_INET6 : AF_INET, text.c_str(), bytes.data()) == 1) size = ipv6 ? 16 : 4;
  }

  std::array<unsigned char, 16> bytes{};
  std::size_t size = 0;  // zero if the text is no address
};

int prefix_bits_of(const sockaddr* netmask) {
  if (netmask == nullptr) return 0;
  int bits = 0;
  for (const unsigned char byte : BinaryAddress(numeric_address(*netmask)).bytes) bits += std::popcount(byte);
  return bits;
}

bool remove_first_letter(std::string_view& text, char letter) {
  const bool found = text.starts_with(letter);
  if (found) text.remove_prefix(1);
  return found;
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr v4{};
  in6_addr v6{};
  if (::inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24U == IN_LOOPBACKNET;
  if (::inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

bool is_numeric_address(const std::string& text) {
  return text.find('\0') == std::string::npos && BinaryAddress(text).size != 0;
}

int common_prefix_bits(const std::string& first, const std::string& second) {
  const BinaryAddress one(first);
  const BinaryAddress other(second);
  int bits = 0;
  for (std::size_t index = 0; one.size == other.size && index < one.size; ++index) {
    const auto difference = static_cast<unsigned char>(one.bytes[index] ^ other.bytes[index]);
    bits += std::countl_zero(difference);
    if (difference != 0) break;
  }
  return bits;
}

std::string format_endpoint(std::string_view host, std::uint16_t port) {
  return is_ipv6(host) ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

std::string numeric_address(const sockaddr& address) {
  if (address.sa_family != AF_INET && address.sa_family != AF_INET6) return {};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> buffer{};
  if (::getnameinfo(&address, size, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST) != 0) return {};
  std::string_view text = buffer.data();
  constexpr std::string_view mapped = "::ffff:";
  if (text.starts_with(mapped) && !is_ipv6(text.substr(mapped.size()))) text.remove_prefix(mapped.size());
  return std::string(text);
}

std::string host_name() {
  utsname names{};
  ::uname(&names);
  return names.nodename;
}

std::vector<std::string> resolve_host(const std::string& host) {
  if (host == "localhost" || host == host_name()) return {loopback_address, "::1"};
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int status = ::getaddrinfo(host.c_str(), nullptr, &hints, &first); status != 0) {
    throw_error(ErrorCode::unavailable, "cannot resolve {}: {}", quote(host), ::gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(first, ::freeaddrinfo);
  std::vector<std::string> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(numeric_address(*entry->ai_addr));
  }
  return addresses;
}

HostConnection connect_host(const std::string& host, std::uint16_t port, TimePoint deadline) {
  const std::vector<std::string> addresses = resolve_host(host);
  std::string first_failure;
  auto untried = std::ssize(addresses);
  for (const std::string& address : addresses) {
    try {
      // An address that drops packets must leave time for the others.
      return {connect_tcp(address, port, deadline_after(time_left(deadline) / untried--)), address};
    } catch (const Error& error) {
      if (first_failure.empty()) first_failure = error.what();
    }
  }
  throw Error(ErrorCode::unavailable, first_failure);
}

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  std::vector<InterfaceAddress> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      std::string address = numeric_address(*entry->ifa_addr);
      if ((entry->ifa_flags & IFF_UP) == 0 || address.starts_with("fe80:")) continue;
      found.push_back({entry->ifa_name, std::move(address), prefix_bits_of(entry->ifa_netmask)});
    }
  }
  return found;
}

std::vector<InterfaceAddress> select_interfaces(std::string_view pattern,
                                                const std::vector<InterfaceAddress>& all) {
  std::set<std::string_view> names;
  for (const InterfaceAddress& entry : all) names.insert(entry.interface);
  std::string_view list = pattern;
  const bool excludes = remove_first_letter(list, '^');
  const bool whole_names = remove_first_letter(list, '=');

  std::vector<InterfaceAddress> unmatched = all;
  std::vector<InterfaceAddress> matched;
  do {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(item.size());
    const bool exact = whole_names || item.empty() || (!excludes && names.contains(item));
    const auto matches = [&](const InterfaceAddress& entry) {
      return exact ? entry.interface == item : entry.interface.starts_with(item);
    };
    std::ranges::copy_if(unmatched, std::back_inserter(matched), matches);
    std::erase_if(unmatched, matches);
  } while (remove_first_letter(list, ','));

  if (excludes ? unmatched.empty() : matched.empty()) {
    throw_invalid(
        "COLLECTIVES_SOCKET_IFNAME is {}, but must select an interface that is up and has an address: {}",
        quote(pattern), fmt::join(names, ", "));
  }
  return excludes ? unmatched : matched;
}

}  // namespace collectives::detail
