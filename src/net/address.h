// Host names, numeric addresses and network interfaces.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

struct sockaddr;

namespace collectives::detail {

inline constexpr const char* loopback_address = "127.0.0.1";

inline bool is_ipv6(std::string_view address) { return address.find(':') != std::string_view::npos; }
/// Whether `host` is "localhost" or a numeric loopback address. Nothing is resolved.
bool is_loopback(const std::string& host);
bool is_numeric_address(const std::string& text);
/// How many leading bits two numeric addresses share. Zero if their families differ.
int common_prefix_bits(const std::string& first, const std::string& second);
/// "host:port" or "[ipv6]:port".
std::string format_endpoint(std::string_view host, std::uint16_t port);
/// IPv4-mapped addresses come in IPv4 form. Empty for families other than IPv4 and IPv6.
std::string numeric_address(const sockaddr& address);

std::string host_name();
/// Numeric addresses. This machine's own name means loopback, whatever it resolves to. Throws `unavailable`.
std::vector<std::string> resolve_host(const std::string& host);

struct HostConnection {
  Fd socket;
  /// The numeric address that answered.
  std::string address;
};

/// Tries each address of `host` once. Throws `unavailable` when none takes the connection.
HostConnection connect_host(const std::string& host, std::uint16_t port, TimePoint deadline);

struct InterfaceAddress {
  std::string interface;
  std::string address;
  /// The length of the subnet's prefix.
  int prefix_bits = 0;

  bool shares_subnet_with(const std::string& other) const {
    return prefix_bits > 0 && common_prefix_bits(address, other) >= prefix_bits;
  }
};

/// The addresses of the interfaces that are up, IPv4 first. Link-local IPv6 addresses are left out, since
/// they mean nothing to another host without its own interface's name.
std::vector<InterfaceAddress> interface_addresses();
/// Those of `all` that a value of COLLECTIVES_SOCKET_IFNAME selects, in the order of its list. As in NCCL,
/// the list holds prefixes, "=" before it makes them whole names, and "^" before that excludes them. A prefix
/// that is an interface's whole name includes only that interface. Throws invalid_argument if none is
/// selected.
std::vector<InterfaceAddress> select_interfaces(std::string_view pattern,
                                                const std::vector<InterfaceAddress>& all);

}  // namespace collectives::detail
