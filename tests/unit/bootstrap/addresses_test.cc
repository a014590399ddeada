// Which addresses a rank offers and tries, on imaginary machines.
#include "bootstrap/addresses.h"

#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using Machine = std::vector<InterfaceAddress>;

Machine cluster_node(int number) {
  return {{"lo", "127.0.0.1", 8},
          {"docker0", "172.17.0.1", 16},
          {"eth0", fmt::format("192.0.2.{}", number), 24},
          {"ib0", fmt::format("203.0.113.{}", number), 24}};
}

/// Ranks on machines of their own.
class ImaginaryWorld {
 public:
  void add(const Machine& machine, const std::string& own_address, const std::string& store_address,
           const std::string& pattern = "") {
    ranks_.push_back({.network = std::to_string(ranks_.size())});
    machines_.emplace_back(pattern, machine).describe(ranks_.back(), own_address, store_address);
  }
  std::vector<std::string> route(int from, int to) const {
    return choose_addresses(ranks_, from, machines_[from])[to];
  }

 private:
  std::vector<Identity> ranks_;
  std::vector<Interfaces> machines_;
};

TEST(Addresses, OneNetworkUsesLoopback) {
  const std::vector<Identity> ranks(2, {.network = "a", .addresses = {"192.0.2.1"}});
  EXPECT_THAT(choose_addresses(ranks, 0, Interfaces("", cluster_node(1))),
              testing::Each(ElementsAre("127.0.0.1")));
}

TEST(Addresses, TheStoresNetworkLeadsAndSharedAddressesAreDropped) {
  ImaginaryWorld world;
  world.add(cluster_node(1), "127.0.0.1", "127.0.0.1");
  world.add(cluster_node(2), "203.0.113.2", "203.0.113.1");
  EXPECT_THAT(world.route(0, 1), ElementsAre("203.0.113.2", "192.0.2.2"));
  EXPECT_THAT(world.route(1, 0), ElementsAre("203.0.113.1", "192.0.2.1"));
  EXPECT_THAT(world.route(0, 0), ElementsAre("203.0.113.1", "192.0.2.1", "172.17.0.1"));
}

TEST(Addresses, EachRankPrefersItsOwnWayToTheStore) {
  ImaginaryWorld world;
  world.add(cluster_node(1), "127.0.0.1", "127.0.0.1");
  world.add(cluster_node(2), "192.0.2.2", "192.0.2.1");
  world.add({{"ib0", "203.0.113.3", 24}}, "203.0.113.3", "203.0.113.1");
  EXPECT_EQ(world.route(2, 0).front(), "203.0.113.1");
  EXPECT_EQ(world.route(2, 1).front(), "203.0.113.2");
  EXPECT_EQ(world.route(1, 0).front(), "192.0.2.1");
}

TEST(Addresses, AProxysAddressIsTheLastResort) {
  ImaginaryWorld world;
  world.add(cluster_node(1), "127.0.0.1", "127.0.0.1");
  world.add(cluster_node(2), "203.0.113.2", "198.51.100.9");
  EXPECT_THAT(world.route(1, 0), ElementsAre("203.0.113.1", "192.0.2.1", "198.51.100.9"));
}

TEST(Addresses, TheFirstShareAFamilyWhereTheyCan) {
  ImaginaryWorld world;
  world.add({{"eth0", "192.0.2.1", 24}, {"eth0", "fd00::1", 64}}, "192.0.2.1", "192.0.2.1");
  world.add({{"eth0", "fd00::2", 64}}, "fd00::2", "fd00::1");
  EXPECT_THAT(world.route(0, 0), ElementsAre("fd00::1", "192.0.2.1"));
  world.add({{"eth0", "192.0.2.3", 24}}, "192.0.2.3", "192.0.2.1");
  EXPECT_THAT(world.route(1, 0), ElementsAre("fd00::1", "192.0.2.1"));
  EXPECT_THAT(world.route(2, 0), ElementsAre("192.0.2.1", "fd00::1"));
}

TEST(Addresses, TheUsersChoiceBeatsTheStoresNetwork) {
  ImaginaryWorld world;
  world.add(cluster_node(1), "127.0.0.1", "127.0.0.1", "eth0");
  world.add(cluster_node(2), "203.0.113.2", "203.0.113.1", "eth0");
  EXPECT_THAT(world.route(0, 1), ElementsAre("192.0.2.2"));
  EXPECT_THAT(world.route(1, 0), ElementsAre("192.0.2.1"));
}

TEST(Addresses, InterfacesAreSelectedAsInNccl) {
  const Machine machine{{"lo", "l"},  {"eth1", "a"}, {"eth10", "b"},
                        {"ib0", "c"}, {"ib1", "d"},  {"eth1", "e"}};
  const auto selected = [&](const char* pattern) {
    std::string letters;
    for (const InterfaceAddress& entry : select_interfaces(pattern, machine)) letters += entry.address;
    return letters;
  };
  for (const auto& [pattern, letters] : {std::pair{"eth1", "ae"},
                                         {"eth", "abe"},
                                         {"ib1,ib0", "dc"},
                                         {"eno1,ib,ib0,", "cd"},
                                         {"=ib,ib1", "d"},
                                         {"^lo,eth1", "cd"},
                                         {"^=lo,eth1,ib", "bcd"}}) {
    EXPECT_EQ(selected(pattern), letters) << pattern;
  }
  for (const char* pattern : {"=eth", "eno", ",", "^l,e,i"}) {
    expect_error(error_from([&] { selected(pattern); }), ErrorCode::invalid_argument,
                 "eth1, eth10, ib0, ib1, lo");
  }
}

}  // namespace
}  // namespace collectives::detail
