// A setup whose secret is known, so that every commitment and proof can be had from its definition.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "codec/encoder.h"
#include "codec/payload.h"

namespace blob::test {

using Random = std::mt19937_64;

template <class F = Fr>
F random_element(Random& random) {
  Uint256 value{};
  do {
    value = {{random(), random(), random(), random() >> 2}};
  } while (!is_less(value, F::modulus()));
  return F::from(value);
}

std::vector<Fr> random_symbols(Random& random, std::size_t count);
std::string random_bytes(Random& random, std::size_t count);

/// The generator times `factor`.
G1Affine in_g1(const Fr& factor);
G2Affine in_g2(const Fr& factor);

/// The bytes of a setup file.
std::string known_g1(std::size_t count);
std::string known_g2(std::size_t count);

/// 5^((r - 1) / count), to the power of `index` with its bits reversed.
Fr frame_root(std::size_t index, std::size_t count);
Fr evaluate(std::span<const Fr> polynomial, const Fr& at);

/// By long division. `g2_count` is the size of the G2 setup, or 0.
EncodedBlob encode_slowly(const std::vector<Fr>& polynomial, FrameShape shape, std::size_t g2_count = 0);
/// In the form of coefficients.
EncodedBlob encode_slowly(std::string_view payload, FrameShape shape, std::size_t g2_count = 0);

}  // namespace blob::test
