// Symbols and compressed points as EigenDA writes them. docs/blob-encoder.md has the format.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bn254/curve.h"

namespace blob {

inline constexpr std::size_t symbol_bytes = 32;
template <class F>
inline constexpr std::size_t point_bytes = sizeof(F);

std::string to_bytes(const Fr& symbol);
std::string to_bytes(const G1Affine& point);
std::string to_bytes(const G2Affine& point);

/// Nothing if the number is not below the field's order.
std::optional<Fr> read_symbol(std::string_view bytes);

/// Throws invalid_argument, with a reason that can follow the point's name.
template <class F>
Affine<F> read_point(std::string_view bytes);

template <class F>
Affine<F> generator();
template <>
G1Affine generator();
template <>
G2Affine generator();

}  // namespace blob
