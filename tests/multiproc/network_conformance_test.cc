// The conformance suite between hosts that are network namespaces, so that the traffic crosses a real link.
#include "support/network_namespaces.h"
#include "testing/conformance/suite.h"

namespace collectives::test {
namespace {

/// Made on first use, so that listing the tests makes none.
const NetworkNamespaces& network() {
  static const NetworkNamespaces hosts(2);
  return hosts;
}

Layout two_unequal_hosts() {
  const std::vector hosts = {0, 1, 1};
  const auto environment = [=](int rank) {
    auto variables = network().environment(hosts[rank]);
    variables.insert({{"COLLECTIVES_CPU_BACKEND", "auto"},
                      {"COLLECTIVES_DEVICE_BACKEND", "auto"},
                      {"COLLECTIVES_TIMEOUT", "60"}});
    return variables;
  };
  return {.name = "namespaces",
          .hosts = hosts,
          .backend = "shm+tcp",
          .environment = environment,
          .options = {.device = Device::cpu()},
          .obstacle = [] { return network().obstacle(); }};
}

const ::testing::PrintToStringParamName name;

INSTANTIATE_TEST_SUITE_P(Network, Conformance, ::testing::Values(two_unequal_hosts()), name);
INSTANTIATE_TEST_SUITE_P(Network, Numerics, ::testing::Values(two_unequal_hosts()), name);
INSTANTIATE_TEST_SUITE_P(Network, LargeCounts, ::testing::Values(two_unequal_hosts()), name);

}  // namespace
}  // namespace collectives::test
