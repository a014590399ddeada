// Which of the optional backends this build has.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace collectives::test {

inline constexpr bool has_gloo = COLLECTIVES_HAS_GLOO;
inline constexpr bool has_fabric = COLLECTIVES_HAS_FABRIC;

/// For FI_PROVIDER. It needs no card, and stays on the address that it is given.
inline constexpr const char* fabric_test_provider = "tcp;ofi_rxm";

/// What makes the ranks of a job use that backend.
inline std::map<std::string, std::string> asking_for(const std::string& backend) {
  return {{"COLLECTIVES_CPU_BACKEND", backend},
          {"COLLECTIVES_DEVICE_BACKEND", backend},
          {"FI_PROVIDER", fabric_test_provider}};
}

inline std::vector<std::string> with_optional_backends(std::vector<std::string> names) {
  if (has_gloo) names.emplace_back("gloo");
  if (has_fabric) names.emplace_back("fabric");
  return names;
}

}  // namespace collectives::test
