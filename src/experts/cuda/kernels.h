// The kernels of the token exchange. Each block takes one row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernel.h"

namespace collectives::detail::kernels {

inline constexpr int row_threads = 128;

enum class RowType : int { float16, bfloat16, float32 };

/// Block i copies row from_rows[i] to row to_rows[i], or to row i if that is null.
COLLECTIVES_KERNEL copy_rows(std::uint8_t* to, const int* to_rows, const std::uint8_t* from,
                             const int* from_rows, std::size_t row_bytes);

/// Row t of `out` becomes the sum of the rows places[t * top_k + j] that are not negative, each times its
/// weight, or times 1 if `weights` is null. It rounds as weighted_sum() does.
COLLECTIVES_KERNEL sum_rows(void* out, const void* results, const int* places, const float* weights,
                            int top_k, std::size_t width, RowType type);

}  // namespace collectives::detail::kernels
