// The fields and the curves, against the textbook's formulas on GMP's integers.
#include <collectives/error.h>
#include <gmock/gmock.h>
#include <gmpxx.h>

#include "blob_encoder/known_setup.h"
#include "bn254/batch.h"
#include "bn254/bytes.h"

namespace blob::test {
namespace {

mpz_class big(const Uint256& value) {
  mpz_class number;
  mpz_import(number.get_mpz_t(), 4, -1, sizeof value.limbs[0], 0, 0, value.limbs);
  return number;
}

/// Half of them have limbs that make the longest carries, in the value or in Montgomery's form.
template <class F>
F awkward_element(Random& random) {
  if (random() % 2 == 0) return random_element<F>(random);
  Uint256 value{};
  for (std::size_t at = 0; at < 4; ++at) {
    const std::uint64_t own = F::modulus().limbs[at];
    value.limbs[at] = std::array<std::uint64_t, 6>{0, 0, 1, ~std::uint64_t{0}, own, own - 1}[random() % 6];
  }
  if (!is_less(value, F::modulus())) return -F::from(random() % 3);
  return random() % 2 == 0 ? F::from(value) : std::bit_cast<F>(value);
}

template <class F>
void check_field(const char* order) {
  const mpz_class p(order);
  ASSERT_EQ(big(F::modulus()), p);
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const F x = awkward_element<F>(random);
    const F y = awkward_element<F>(random);
    const mpz_class a = big(x.value());
    const mpz_class b = big(y.value());
    const auto expect = [&](const F& got, const mpz_class& expected) {
      // The form must be the reduced one too, since elements are compared by it.
      ASSERT_EQ(big(std::bit_cast<Uint256>(got)), mpz_class((expected << 256) % p)) << a << " and " << b;
    };
    expect(x, a);
    expect(F::from(x.value()), a);
    expect(x + y, a + b);
    expect(x - y, a + p - b);
    expect(-x, p - a);
    expect(x * y, a * b);
    EXPECT_EQ(big(high_product(x.value(), y.value())), mpz_class(a * b >> 256));
    if (trial % 20 == 0) expect(x.inverse() * x, x.is_zero() ? 0 : 1);
  }
}

TEST(Bn254, FieldsAgreeWithGmp) {
  check_field<Fp>("21888242871839275222246405745257275088696311157297823662689037894645226208583");
  check_field<Fr>("21888242871839275222246405745257275088548364400416034343698204186575808495617");
}

template <class F>
void check_batches() {
  Random random(11);
  for (std::size_t count = 0; count < 70; ++count) {
    std::vector<F> values(count);
    std::vector<F> factors(count);
    for (auto* list : {&values, &factors})
      std::ranges::generate(*list, [&] { return awkward_element<F>(random); });
    std::vector<F> results = values;
    multiply_all(std::span(results), factors.data());
    for (std::size_t at = 0; at < count; ++at) ASSERT_EQ(results[at], values[at] * factors[at]);
    std::erase(values, F{});
    results = values;
    invert_all(std::span(results));
    for (std::size_t at = 0; at < values.size(); ++at) ASSERT_EQ(results[at] * values[at], F::one());
  }
}

TEST(Bn254, BatchesAgreeWithSingleElements) {
  check_batches<Fp>();
  check_batches<Fr>();
}

TEST(Bn254, SignedDigitsAddUp) {
  Random random(2);
  for (unsigned trial = 0; trial < 300; ++trial) {
    const Uint256 value = awkward_element<Fr>(random).value();
    const unsigned width = 2 + trial % 15;
    mpz_class sum;
    for (unsigned index = 254 / width + 1; index-- > 0;) {
      ASSERT_LE(std::abs(value.signed_digit(index, width)), 1 << (width - 1));
      sum = (sum << width) + value.signed_digit(index, width);
    }
    ASSERT_EQ(sum, big(value));
  }
}

/// An element of Fp2, and so of Fp too.
struct Complex {
  Complex(const mpz_class& a, const mpz_class& b) {
    mpz_mod(real.get_mpz_t(), a.get_mpz_t(), big(Fp::modulus()).get_mpz_t());
    mpz_mod(imaginary.get_mpz_t(), b.get_mpz_t(), big(Fp::modulus()).get_mpz_t());
  }
  explicit Complex(const Fp& element) : real(big(element.value())) {}
  explicit Complex(const Fp2& element) : Complex(big(element.real.value()), big(element.imaginary.value())) {}

  bool operator==(const Complex&) const = default;
  Complex operator-(const Complex& other) const { return {real - other.real, imaginary - other.imaginary}; }
  Complex operator*(const Complex& other) const {
    return {real * other.real - imaginary * other.imaginary, real * other.imaginary + imaginary * other.real};
  }
  Complex operator/(const Complex& other) const {
    mpz_class factor = other.real * other.real + other.imaginary * other.imaginary;
    mpz_invert(factor.get_mpz_t(), factor.get_mpz_t(), big(Fp::modulus()).get_mpz_t());
    return *this * Complex(other.real * factor, -other.imaginary * factor);
  }

  mpz_class real;
  mpz_class imaginary;
};

using SlowPoint = std::optional<std::pair<Complex, Complex>>;

template <class F>
SlowPoint slow(const Jacobian<F>& point) {
  const Affine<F> affine = to_affine(std::vector{point})[0];
  return affine.is_infinity() ? SlowPoint() : std::pair(Complex(affine.x), Complex(affine.y));
}

SlowPoint slow_sum(const SlowPoint& a, const SlowPoint& b) {
  if (!a || !b) return a ? a : b;
  const auto& [x, y] = *a;
  if (x == b->first && y != b->second) return {};
  const Complex slope =
      a == b ? Complex(3, 0) * x * x / (Complex(2, 0) * y) : (b->second - y) / (b->first - x);
  const Complex new_x = slope * slope - x - b->first;
  return std::pair(new_x, slope * (x - new_x) - y);
}

template <class F>
void check_curve(int trials) {
  Random random(3);
  Jacobian<F> point = Jacobian<F>::from(generator<F>());
  for (int trial = 0; trial < trials; ++trial) {
    const Fr factor = awkward_element<Fr>(random);
    const SlowPoint base = slow(point);
    SlowPoint expected;
    for (unsigned bit = 254; bit-- > 0;)
      expected =
          slow_sum(slow_sum(expected, expected), factor.value().bits(bit, 1) != 0 ? base : SlowPoint());
    const Jacobian<F> product = point * factor;
    ASSERT_EQ(slow(product), expected) << big(factor.value());

    const auto same_elsewhere = point.doubled() - point;
    for (const Jacobian<F>& other : {product, same_elsewhere, -same_elsewhere, Jacobian<F>{}}) {
      const Affine<F> affine = to_affine(std::vector{other})[0];
      const SlowPoint sum = slow_sum(base, slow(other));
      ASSERT_TRUE(slow(point + other) == sum && slow(other + point) == sum && slow(point + affine) == sum);
      ASSERT_EQ(read_point<F>(to_bytes(affine)), affine);
    }
    if (!product.is_infinity()) point = product;
  }
}

TEST(Bn254, G1AgreesWithGmp) { check_curve<Fp>(24); }
TEST(Bn254, G2AgreesWithGmp) { check_curve<Fp2>(8); }

TEST(Bn254, SplittingAScalarLosesNothing) {
  Random random(4);
  for (int trial = 0; trial < 300; ++trial) {
    const Fr a = awkward_element<Fr>(random);
    const Fr b = awkward_element<Fr>(random);
    ASSERT_EQ(to_affine(std::vector{G1::from(in_g1(a)) + in_g1(b)})[0], in_g1(a + b));
  }
}

TEST(Bn254, RefusesBytesThatAreNoPoint) {
  const auto expect_refused = [](char first, char last, const char* reason) {
    const std::string bytes = first + std::string(30, '\0') + last;
    EXPECT_THAT([&] { read_point<Fp>(bytes); },
                testing::ThrowsMessage<collectives::Error>(testing::HasSubstr(reason)));
  };
  expect_refused('\x80', 4, "not on the curve");
  expect_refused('\xBF', 0, "not below the field's order");
  expect_refused('\x00', 1, "not compressed");
  expect_refused('\x40', 1, "marked as infinity");
  std::string order = to_bytes(-Fr::one());
  EXPECT_EQ(read_symbol(order), -Fr::one());
  ++order.back();
  EXPECT_FALSE(read_symbol(order));
}

}  // namespace
}  // namespace blob::test
