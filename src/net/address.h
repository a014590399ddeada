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
/// "host:port" or "[ipv6]:port".
std::string format_endpoint(std::string_view host, std::uint16_t port);
/// IPv4-mapped addresses come in IPv4 form. Empty for families other than IPv4 and IPv6.
std::string numeric_address(const sockaddr& address);

std::string host_name();

struct HostConnection {
  Fd socket;
  /// The numeric address that answered.
  std::string address;
};

/// Tries each address of `host` once. This machine's own name means loopback, whatever it resolves to.
/// Throws `unavailable` when none takes the connection.
HostConnection connect_host(const std::string& host, std::uint16_t port, TimePoint deadline);

struct InterfaceAddress {
  std::string interface;
  std::string address;
};

/// The addresses of the interfaces that are up, IPv4 first. Link-local IPv6 addresses are left out, since
/// they mean nothing to another host without its own interface's name.
std::vector<InterfaceAddress> interface_addresses();
/// Those of one interface. Throws invalid_argument, listing the interfaces, if it has none.
std::vector<std::string> addresses_of_interface(const std::string& name);

}  // namespace collectives::detail
