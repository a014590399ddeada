// Between a payload and the coefficients of its polynomial. docs/blob-encoder.md has the format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "devices/devices.h"

namespace blob {

/// What a payload's symbols are of the polynomial.
enum class Form { coefficients, evaluations };

/// With the header and the padding: a power of two.
std::size_t symbols_for(std::size_t payload_bytes);

std::vector<Fr> to_polynomial(std::string_view payload, Form form, TransformDevice& device);

/// `coefficients` may end in any number of zeros. Throws invalid_argument, with a reason, if no payload gives
/// them.
std::string to_payload(std::vector<Fr> coefficients, Form form, TransformDevice& device);

/// Between the natural order and that of a Transform.
void reverse_index_bits(std::span<Fr> symbols);

/// Divides by a power of two, such as the factor that an inverse Transform leaves.
void divide_all(std::span<Fr> symbols, std::size_t divisor);

}  // namespace blob
