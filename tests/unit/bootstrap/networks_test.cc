// Joining a world whose hosts are network namespaces with several networks.
#include <collectives/testing.h>

#include "bootstrap/join.h"
#include "bootstrap/store/client.h"
#include "support/network_namespaces.h"
#include "support/scratch.h"
#include "unit/bootstrap/forward.h"

namespace collectives::detail {
namespace {

using test::NetworkNamespaces;

/// Stands for a framework's store, which reveals nothing about the network.
class FileStore final : public Store {
 public:
  void set(const std::string& /*key*/, const std::string& value) override {
    std::ofstream(path_ + ".new") << value;
    std::filesystem::rename(path_ + ".new", path_);
  }
  std::optional<std::string> get(const std::string& /*key*/, Milliseconds /*timeout*/) override {
    return std::filesystem::exists(path_) ? std::optional(read_file(path_)) : std::nullopt;
  }

 private:
  std::string path_ = environment_variable("STORE_FILE").value_or("");
};

/// Every host has eth0, ib0, and a docker0 with the same address.
class Networks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!network_.obstacle().empty()) GTEST_SKIP() << network_.obstacle();
    network_.add_network("ib0", "203.0.113.");
    network_.add_bridge("docker0", "172.17.0.1/16");
  }

  static std::string ib(int host) { return fmt::format("203.0.113.{}", host + 1); }
  static std::string eth(int host) { return NetworkNamespaces::address(host); }

  /// Runs a rank on each host.
  void on_each_host(const std::string& master, const std::function<void(int, JoinOptions)>& body) const {
    const auto environment = [&](int rank) {
      auto variables = network_.environment(rank);
      variables["MASTER_ADDR"] = master;
      variables["STORE_FILE"] = folder_ / "store";
      return variables;
    };
    testing::run_ranks(
        3, [&] { body(testing::rank(), {.config = Config::from_environment(), .name = {}, .note = {}}); },
        {.environment = environment});
  }

  static void expect_first_addresses(const Admission& world, std::string (*address)(int)) {
    const int size = static_cast<int>(world.members.size());
    for (int rank = 0; rank < size; ++rank) {
      const Member& member = world.members[rank];
      EXPECT_EQ(member.addresses.front(), address(rank));
      EXPECT_NO_THROW(connect_tcp(address(rank), member.port, in_ample_time()));
      if (rank == world.rank) continue;
      EXPECT_EQ(std::ranges::count(member.addresses, "172.17.0.1"), 0);
    }
    world.job->store.client->rendezvous("done", world.rank, size, "", in_ample_time());
  }

  NetworkNamespaces network_{3};
  Scratch folder_;
};

TEST_F(Networks, AFrameworksStoreLeadsToTheNetworkOfItsMasterAddress) {
  on_each_host(ib(0), [&](int rank, const JoinOptions& options) {
    if (rank == 2) {
      ASSERT_EQ(network_.run(2, {"ip", "link", "delete", "eth0"}).status, 0);
    }
    FileStore outer;
    const Admission world = join_through(rank, 3, outer, options);
    if (rank == 1) {
      EXPECT_THAT(world.members[0].addresses, ElementsAre(ib(0), eth(0)));
      EXPECT_NO_THROW(connect_tcp(eth(0), world.members[0].port, in_ample_time()));
    }
    expect_first_addresses(world, ib);
  });
}

TEST_F(Networks, RankZeroMayBeGivenLocalhost) {
  on_each_host(ib(0), [](int rank, const JoinOptions& options) {
    expect_first_addresses(join_at(rank, 3, rank == 0 ? "localhost:29500" : ib(0) + ":29500", options), ib);
  });
}

TEST_F(Networks, TheMasterAddressMayBeAProxyThatForwardsOnePort) {
  on_each_host(ib(2), [](int rank, const JoinOptions& options) {
    if (rank == 2) {
      forward_one_connection(listen_tcp(ib(2), 29500), ib(0), 29500);
    } else {
      expect_first_addresses(join_at(rank, 2, ib(2) + ":29500", options), ib);
    }
  });
}

TEST_F(Networks, TheInterfaceNameTakesListsPrefixesAndExclusions) {
  on_each_host(ib(0), [](int rank, JoinOptions options) {
    options.config.interface_name = std::array{"eno1,eth0", "et", "^ib,docker"}.at(rank);
    expect_first_addresses(join_from_environment(options), eth);
  });
}

}  // namespace
}  // namespace collectives::detail
