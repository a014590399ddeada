// Points of y^2 = x^3 + b, where b is 3 for G1 and 3 / (9 + i) for G2. In both forms `{}` is infinity.
#pragma once

#include "bn254/field.h"

namespace blob {

template <class F>
struct Affine {
  /// No point of either curve has y = 0.
  BLOB_INLINE bool is_infinity() const { return y.is_zero(); }
  BLOB_INLINE bool operator==(const Affine& other) const { return x == other.x && y == other.y; }
  BLOB_INLINE Affine operator-() const { return {x, -y}; }

  F x;
  F y;
};

/// Stands for (x / z^2, y / z^3).
template <class F>
struct Jacobian {
  BLOB_INLINE static Jacobian from(const Affine<F>& point) {
    return {point.x, point.y, point.is_infinity() ? F{} : F::one()};
  }

  BLOB_INLINE bool is_infinity() const { return z.is_zero(); }

  BLOB_OUTLINED Jacobian doubled() const {
    const F x_squared = x.squared();
    const F slope = x_squared.doubled() + x_squared;
    const F twice_y_squared = y.squared().doubled();
    const F scaled_x = (x * twice_y_squared).doubled();
    const F new_x = slope.squared() - scaled_x.doubled();
    return {new_x, slope * (scaled_x - new_x) - twice_y_squared.squared().doubled(), (y * z).doubled()};
  }

  BLOB_OUTLINED Jacobian operator+(const Jacobian& other) const {
    if (is_infinity()) return other;
    if (other.is_infinity()) return *this;
    const F other_squared = other.z.squared();
    const Jacobian scaled{x * other_squared, y * other_squared * other.z, z * other.z};
    return scaled.plus(other.x, other.y, z);
  }
  BLOB_INLINE Jacobian operator+(const Affine<F>& other) const {
    if (is_infinity()) return from(other);
    return other.is_infinity() ? *this : plus(other.x, other.y, z);
  }
  BLOB_INLINE Jacobian operator-() const { return {x, -y, z}; }
  BLOB_INLINE Jacobian operator-(const Jacobian& other) const { return *this + -other; }

  F x;
  F y;
  F z;

 private:
  /// The other point has this one's z once it is scaled by `factor`. Neither is infinity.
  BLOB_OUTLINED Jacobian plus(const F& other_x, const F& other_y, const F& factor) const {
    const F factor_squared = factor.squared();
    const F run = other_x * factor_squared - x;
    const F rise = other_y * factor_squared * factor - y;
    if (run.is_zero()) return rise.is_zero() ? doubled() : Jacobian{};
    const F run_squared = run.squared();
    const F run_cubed = run_squared * run;
    const F scaled_x = x * run_squared;
    const F new_x = rise.squared() - run_cubed - scaled_x.doubled();
    return {new_x, rise * (scaled_x - new_x) - y * run_cubed, z * run};
  }
};

using G1 = Jacobian<Fp>;
using G2 = Jacobian<Fp2>;
using G1Affine = Affine<Fp>;
using G2Affine = Affine<Fp2>;

/// A point times each signed digit of 4 bits.
template <class Point>
class Multiples {
 public:
  static constexpr unsigned width = 4;

  BLOB_INLINE explicit Multiples(const Point& point) {
    table_[0] = {};
    table_[1] = point;
    for (int at = 2; at <= 8; ++at)
      table_[at] = at % 2 == 0 ? table_[at / 2].doubled() : table_[at - 1] + point;
  }

  BLOB_INLINE Point operator[](int digit) const { return digit < 0 ? -table_[-digit] : table_[digit]; }

 private:
  Point table_[9];
};

template <class Point>
BLOB_INLINE Point shifted_left(Point point, unsigned bits) {
  for (; bits > 0 && !point.is_infinity(); --bits) point = point.doubled();
  return point;
}

/// `factor` must be below 2^255.
BLOB_OUTLINED inline G2 operator*(const G2& point, const Uint256& factor) {
  const Multiples<G2> multiples(point);
  G2 sum{};
  for (unsigned index = 64; index-- > 0;)
    sum = shifted_left(sum, multiples.width) + multiples[factor.signed_digit(index, multiples.width)];
  return sum;
}
BLOB_INLINE G2 operator*(const G2& point, const Fr& factor) { return point * factor.value(); }

/// An element of Fr that is within 2^128 of zero.
struct HalfScalar {
  BLOB_INLINE explicit HalfScalar(const Fr& element)
      : magnitude(element.value()), sign(magnitude.limbs[3] == 0 ? 1 : -1) {
    if (sign < 0) magnitude = (-element).value();
  }
  BLOB_INLINE int digit(unsigned index) const {
    return sign * magnitude.signed_digit(index, Multiples<G1>::width);
  }

  Uint256 magnitude;
  int sign;
};

/// Gallant, Lambert and Vanstone's method, which halves the doublings. Multiplying x by beta multiplies a
/// point by lambda. The vectors (a, -b) and (a + b, a) are short and both stand for zero as first + second x
/// lambda, so taking them off (factor, 0) leaves two halves.
BLOB_OUTLINED inline G1 operator*(const G1& point, const Fr& factor) {
  constexpr Fp beta = Fp::from({{0x5763473177FFFFFE, 0xD4F263F1ACDB5C4F, 0x59E26BCEA0D48BAC, 0}});
  constexpr Fr lambda = Fr::from({{0x8B17EA66B99C90DD, 0x5BFC41088D8DAAA7, 0xB3C4D79D41A91758, 0}});
  constexpr Fr a = Fr::from(0x89D3256894D213E3);
  constexpr Fr b = Fr::from({{0x8211BBEB7D4F1128, 0x6F4D8248EEB859FC, 0, 0}});
  // These are a and b times 2^256 / r.
  constexpr Uint256 a_share{{0xD91D232EC7E0B3D7, 2, 0, 0}};
  constexpr Uint256 b_share{{0x7A7BD9D4391EB18D, 0x4CCEF014A773D2CF, 2, 0}};

  const Uint256 whole = factor.value();
  const Fr rest = Fr::from(high_product(whole, a_share)) * b - Fr::from(high_product(whole, b_share)) * a;
  const HalfScalar first(factor - rest * lambda);
  const HalfScalar second(rest);
  const Multiples<G1> multiples(point);
  G1 sum{};
  for (unsigned index = 33; index-- > 0;) {
    G1 turned = multiples[second.digit(index)];
    turned.x = turned.x * beta;
    sum = shifted_left(sum, multiples.width) + multiples[first.digit(index)] + turned;
  }
  return sum;
}

}  // namespace blob
