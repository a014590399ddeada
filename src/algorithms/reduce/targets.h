// Which vector instructions reduce() can use on this machine.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace collectives::detail {

struct SimdTarget {
  std::int64_t bit;       ///< What hwy::SetSupportedTargetsForTest() takes to force this target.
  std::string_view name;  ///< Highway's name for it: "AVX3" (AVX-512), "AVX2", "NEON"...
};

/// The targets that are compiled in and that this CPU runs, best first. While a test forces a target,
/// that is the only one.
std::vector<SimdTarget> simd_targets();

/// The name of the target that reduce() dispatches to.
std::string_view simd_target_in_use() noexcept;

}  // namespace collectives::detail
