#include "bn254/bytes.h"

#include <endian.h>

#include <cstring>

#include "base/errors.h"

namespace blob {
namespace {

using collectives::detail::throw_invalid;

/// The top two bits of a point.
enum PointTag : std::uint8_t {
  infinity_tag = 0x40,
  smaller_y_tag = 0x80,
  larger_y_tag = 0xC0,
  tag_bits = 0xC0
};

template <class F>
std::string big_endian(const F& element) {
  const Uint256 value = element.value();
  std::string bytes(symbol_bytes, '\0');
  for (std::size_t at = 0; at < 4; ++at) {
    const std::uint64_t limb = htobe64(value.limbs[3 - at]);
    std::memcpy(&bytes[8 * at], &limb, sizeof limb);
  }
  return bytes;
}
std::string big_endian(const Fp2& element) {
  return big_endian(element.imaginary) + big_endian(element.real);
}

template <class F>
bool read_element(std::string_view bytes, F& element) {
  Uint256 value{};
  for (std::size_t at = 0; at < 4; ++at) {
    std::uint64_t limb = 0;
    std::memcpy(&limb, &bytes[8 * at], sizeof limb);
    value.limbs[3 - at] = be64toh(limb);
  }
  if (!is_less(value, F::modulus())) return false;
  element = F::from(value);
  return true;
}
bool read_element(std::string_view bytes, Fp2& element) {
  return read_element(bytes, element.imaginary) && read_element(bytes.substr(symbol_bytes), element.real);
}

bool is_larger(const Fp& y) { return is_less((-y).value(), y.value()); }
bool is_larger(const Fp2& y) { return is_larger(y.imaginary.is_zero() ? y.real : y.imaginary); }

/// A square root of the element, or else of its negative: p is 3 modulo 4, and the exponent is (p + 1) / 4.
Fp candidate_root(const Fp& element) {
  static const Uint256 exponent = Fp::from(4).inverse().value();
  return element.power(exponent);
}

/// A square root if there is one. That of a + bi has the real part sqrt((a +- sqrt(a^2 + b^2)) / 2).
Fp2 candidate_root(const Fp2& element) {
  if (element.imaginary.is_zero()) {
    const Fp root = candidate_root(element.real);
    return root.squared() == element.real ? Fp2{root, {}} : Fp2{{}, root};
  }
  static const Fp half = Fp::from(2).inverse();
  const Fp square = (element.real + candidate_root(element.norm())) * half;
  const Fp root = candidate_root(square);
  const Fp other = element.imaginary * root.doubled().inverse();
  return root.squared() == square ? Fp2{root, other} : Fp2{other, root};
}

Fp y_squared(const Fp& x) { return x.squared() * x + Fp::from(3); }
Fp2 y_squared(const Fp2& x) {
  static const Fp2 b = Fp2{Fp::from(3), {}} * Fp2{Fp::from(9), Fp::one()}.inverse();
  return x.squared() * x + b;
}

template <class F>
std::string compress(const Affine<F>& point) {
  std::string bytes = big_endian(point.x);
  const PointTag tag = point.is_infinity() ? infinity_tag : is_larger(point.y) ? larger_y_tag : smaller_y_tag;
  bytes[0] = static_cast<char>(bytes[0] | tag);
  return bytes;
}

template <class F>
Affine<F> point_at(const F& x, bool has_larger_y) {
  const F square = y_squared(x);
  const F y = candidate_root(square);
  if (y.squared() != square) throw_invalid("is not on the curve");
  return {x, is_larger(y) == has_larger_y ? y : -y};
}

}  // namespace

std::string to_bytes(const Fr& symbol) { return big_endian(symbol); }
std::string to_bytes(const G1Affine& point) { return compress(point); }
std::string to_bytes(const G2Affine& point) { return compress(point); }

std::optional<Fr> read_symbol(std::string_view bytes) {
  Fr symbol{};
  return read_element(bytes, symbol) ? std::optional(symbol) : std::nullopt;
}

template <class F>
Affine<F> read_point(std::string_view bytes) {
  std::string untagged(bytes);
  const int tag = untagged[0] & tag_bits;
  untagged[0] = static_cast<char>(untagged[0] & ~tag_bits & 0xFF);
  F x{};
  if (tag == 0) throw_invalid("is not compressed: its top two bits are zeros");
  if (!read_element(untagged, x)) throw_invalid("has an x that is not below the field's order");
  if (tag != infinity_tag) return point_at(x, tag == larger_y_tag);
  if (!x.is_zero()) throw_invalid("is marked as infinity, but has an x");
  return {};
}
template G1Affine read_point(std::string_view);
template G2Affine read_point(std::string_view);

template <>
G1Affine generator() {
  return {Fp::one(), Fp::from(2)};
}

template <>
G2Affine generator() {
  const Fp2 x{Fp::from({{0x46DEBD5CD992F6ED, 0x674322D4F75EDADD, 0x426A00665E5C4479, 0x1800DEEF121F1E76}}),
              Fp::from({{0x97E485B7AEF312C2, 0xF1AA493335A9E712, 0x7260BFB731FB5D25, 0x198E9393920D483A}})};
  return point_at(x, false);
}

}  // namespace blob
