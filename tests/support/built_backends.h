// Which of the optional backends this build has.
#pragma once

#include <string>
#include <vector>

namespace collectives::test {

inline constexpr bool has_gloo = COLLECTIVES_HAS_GLOO;
inline constexpr bool has_fabric = COLLECTIVES_HAS_FABRIC;

/// For FI_PROVIDER. It needs no card, and stays on the address that it is given.
inline constexpr const char* fabric_test_provider = "tcp;ofi_rxm";

inline std::vector<std::string> with_optional_backends(std::vector<std::string> names) {
  if (has_gloo) names.emplace_back("gloo");
  if (has_fabric) names.emplace_back("fabric");
  return names;
}

}  // namespace collectives::test
