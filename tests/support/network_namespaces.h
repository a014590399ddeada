// Hosts made of network namespaces, for tests that need a real network between ranks.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/fd.h"

namespace collectives::test {

/// Each host has `lo` and `eth0`, one end of a veth pair whose other end is on a bridge in an outer private
/// namespace. The namespaces have no names, so nothing outside changes, and they go with their last user.
///
///     const NetworkNamespaces network(2);
///     if (!network.obstacle().empty()) GTEST_SKIP() << network.obstacle();
///     run_ranks(3, body, {.environment = [&](int rank) { return network.environment(rank / 2); }});
///
/// In a rank that was started with environment(), the constructor makes nothing and stands for the test's
/// own hosts, so run() works there too.
class NetworkNamespaces {
 public:
  struct Outcome {
    /// The exit status; 127 if the program is not installed.
    int status = 0;
    /// Both streams.
    std::string output;
  };

  static constexpr const char* interface = "eth0";

  explicit NetworkNamespaces(int hosts);

  /// Why this machine cannot make the hosts; empty if they are ready.
  const std::string& obstacle() const noexcept { return obstacle_; }
  static std::string address(int host);

  /// Gives every host one more interface, on a switch of its own, with the address `subnet` followed by
  /// host + 1. Like add_bridge(), it does nothing in a rank.
  void add_network(const std::string& name, const std::string& subnet) const;
  /// Gives every host a bridge that leads nowhere and has the same `address`, as Docker does.
  void add_bridge(const std::string& name, const std::string& address) const;

  /// Variables with which a program that links to this class moves to `host` before main(), and init()
  /// finds the store on host 0. Rank 0 starts that store, so it must be on host 0.
  std::map<std::string, std::string> environment(int host) const;

  /// Why this machine cannot make the hosts or cannot filter their packets; empty if it can do both.
  std::string obstacle_to_filters() const;
  /// Replaces the host's nftables rules, such as "ip saddr 198.51.100.1 drop", for the packets that come and
  /// those that go. With none, its network is whole again.
  void filter(int host, const std::string& input = {}, const std::string& output = {}) const;

  /// Runs a program, such as `tc` or `ip`, on `host` with the right to change its network, and waits for it.
  Outcome run(int host, const std::vector<std::string>& command) const;

 private:
  void build(int hosts);
  void ip(const detail::Fd& network, std::vector<std::string> command, const detail::Fd& passed = {}) const;

  std::string obstacle_;
  /// Empty where the process may make network namespaces without one.
  detail::Fd user_;
  detail::Fd outer_;
  std::vector<detail::Fd> hosts_;
};

/// The path of a program on PATH or in the system's sbin folders; empty if there is none.
std::string find_program(const std::string& name);

}  // namespace collectives::test
