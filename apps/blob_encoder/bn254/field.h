// BN254's fields: Fr for symbols, Fp for the coordinates of G1, and Fp2 for those of G2.
#pragma once

#include "bn254/uint256.h"

namespace blob {

/// The integers modulo a prime below 2^254, in Montgomery's form. `{}` is zero.
template <std::uint64_t... Limbs>
class Field {
 public:
  BLOB_INLINE static constexpr Uint256 modulus() { return {{Limbs...}}; }

  /// Of the modulus, modulo 2^64. Each of Newton's steps doubles the bits that are right.
  BLOB_INLINE static constexpr std::uint64_t negated_inverse() {
    std::uint64_t result = 1;
    for (int step = 0; step < 6; ++step) result *= 2 - modulus().limbs[0] * result;
    return 0 - result;
  }

  BLOB_INLINE static constexpr Field one() {
    constexpr Uint256 form = power_of_two(256);
    return with_form(form);
  }
  /// `value` must be below the modulus.
  BLOB_INLINE static constexpr Field from(const Uint256& value) {
    constexpr Uint256 factor = power_of_two(512);
    return with_form(value) * with_form(factor);
  }
  BLOB_INLINE static constexpr Field from(std::uint64_t value) { return from(Uint256{{value, 0, 0, 0}}); }
  BLOB_INLINE Uint256 value() const { return (*this * with_form({{1, 0, 0, 0}})).form_; }

  BLOB_INLINE bool operator==(const Field& other) const { return form_ == other.form_; }
  BLOB_INLINE bool is_zero() const { return form_ == Uint256{}; }

  BLOB_INLINE Field operator+(const Field& other) const {
    Uint256 sum = form_;
    add_to(sum, other.form_);
    return with_form(difference(sum, modulus()));
  }
  BLOB_INLINE Field operator-(const Field& other) const { return with_form(difference(form_, other.form_)); }
  BLOB_INLINE Field operator-() const { return Field{} - *this; }
  BLOB_INLINE Field doubled() const { return *this + *this; }

  BLOB_INLINE constexpr Field operator*(const Field& other) const {
#ifdef BLOB_X86
    if (!std::is_constant_evaluated() && has_adx) return with_form(product<AdxWideSum>(form_, other.form_));
#endif
    return with_form(portable_product(form_, other.form_));
  }
  BLOB_INLINE Field squared() const { return *this * *this; }

  BLOB_OUTLINED Field power(const Uint256& exponent) const {
    Field result = one();
    for (unsigned bit = 256; bit-- > 0;) {
      result = result.squared();
      if (exponent.bits(bit, 1) != 0) result = result * *this;
    }
    return result;
  }
  /// Zero gives zero.
  BLOB_INLINE Field inverse() const {
    Uint256 exponent = modulus();
    subtract_from(exponent, {{2, 0, 0, 0}});
    return power(exponent);
  }

 private:
  BLOB_INLINE static constexpr Field with_form(const Uint256& form) {
    Field made{};
    made.form_ = form;
    return made;
  }

  /// Adds the modulus if a is less than b.
  BLOB_INLINE static constexpr Uint256 difference(Uint256 a, const Uint256& b) {
    const std::uint64_t borrow = subtract_from(a, b);
    add_to(a, {{(Limbs & borrow)...}});
    return a;
  }

  BLOB_INLINE static constexpr Uint256 power_of_two(int exponent) {
    Uint256 result{{1, 0, 0, 0}};
    for (; exponent > 0; --exponent) {
      add_to(result, Uint256(result));
      result = difference(result, modulus());
    }
    return result;
  }

  template <class Sum>
  BLOB_INLINE static constexpr void add_and_reduce(Sum& sum, const Uint256& a, std::uint64_t limb) {
    constexpr std::uint64_t factor = negated_inverse();
    sum.add_product(a, limb);
    sum.add_product(modulus(), sum.low.limbs[0] * factor);
    sum.drop_lowest_limb();
  }

  template <class Sum>
  BLOB_INLINE static constexpr Uint256 product(const Uint256& a, const Uint256& b) {
    Sum sum;
    add_and_reduce(sum, a, b.limbs[0]);
    add_and_reduce(sum, a, b.limbs[1]);
    add_and_reduce(sum, a, b.limbs[2]);
    add_and_reduce(sum, a, b.limbs[3]);
    return difference(sum.low, modulus());
  }
  BLOB_OUTLINED static constexpr Uint256 portable_product(Uint256 a, Uint256 b) {
    return product<WideSum>(a, b);
  }

  Uint256 form_;
};

using Fp = Field<0x3C208C16D87CFD47, 0x97816A916871CA8D, 0xB85045B68181585D, 0x30644E72E131A029>;
using Fr = Field<0x43E1F593F0000001, 0x2833E84879B97091, 0xB85045B68181585D, 0x30644E72E131A029>;

/// real + imaginary x i, where i^2 = -1.
struct Fp2 {
  BLOB_INLINE static Fp2 one() { return {Fp::one(), {}}; }

  BLOB_INLINE bool operator==(const Fp2& other) const {
    return real == other.real && imaginary == other.imaginary;
  }
  BLOB_INLINE bool is_zero() const { return real.is_zero() && imaginary.is_zero(); }

  BLOB_OUTLINED Fp2 operator+(const Fp2& other) const {
    return {real + other.real, imaginary + other.imaginary};
  }
  BLOB_OUTLINED Fp2 operator-(const Fp2& other) const {
    return {real - other.real, imaginary - other.imaginary};
  }
  BLOB_INLINE Fp2 operator-() const { return Fp2{} - *this; }
  BLOB_INLINE Fp2 doubled() const { return *this + *this; }

  BLOB_OUTLINED Fp2 operator*(const Fp2& other) const {
    const Fp reals = real * other.real;
    const Fp imaginaries = imaginary * other.imaginary;
    return {reals - imaginaries, (real + imaginary) * (other.real + other.imaginary) - reals - imaginaries};
  }
  BLOB_OUTLINED Fp2 squared() const {
    return {(real + imaginary) * (real - imaginary), (real * imaginary).doubled()};
  }
  BLOB_INLINE Fp norm() const { return real.squared() + imaginary.squared(); }
  BLOB_INLINE Fp2 inverse() const { return Fp2{real, -imaginary} * Fp2{norm().inverse(), {}}; }

  Fp real;
  Fp imaginary;
};

}  // namespace blob
