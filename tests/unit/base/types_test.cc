#include <collectives/collectives.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <vector>

namespace collectives {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// A narrow float by the textbook's formula, with none of the bit tricks under test.
template <class T, int fraction_bits, int bias, bool has_infinity = true>
struct Format {
  using Type = T;
  static constexpr int sign = 1 << (8 * sizeof(T) - 1);
  /// What overflows becomes this. In a type without infinity it is the one NaN.
  static constexpr int infinity_bits = has_infinity ? (2 * bias + 1) << fraction_bits : sign - 1;
  static constexpr int first_nan = infinity_bits + (has_infinity ? 1 : 0);

  /// Infinity's bits give the power of two that rounding treats it as.
  static double magnitude(int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits);
    if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
};

template <class F>
class NarrowFloat : public ::testing::Test {};
using Formats = ::testing::Types<Format<Float16, 10, 15>, Format<BFloat16, 7, 127>,
                                 Format<Float8E4M3, 3, 7, false>, Format<Float8E5M2, 2, 15>>;
TYPED_TEST_SUITE(NarrowFloat, Formats, );

TYPED_TEST(NarrowFloat, EveryPatternWidensExactly) {
  for (int bits = 0; bits < 2 * TypeParam::sign; ++bits) {
    typename TypeParam::Type value;
    value.bits = static_cast<decltype(value.bits)>(bits);
    const auto wide = static_cast<float>(value);
    const int magnitude = bits % TypeParam::sign;
    ASSERT_EQ(std::signbit(wide), bits >= TypeParam::sign) << bits;
    ASSERT_EQ(std::isnan(wide), magnitude >= TypeParam::first_nan) << bits;
    ASSERT_EQ(std::isinf(wide), magnitude == TypeParam::infinity_bits && !std::isnan(wide)) << bits;
    if (std::isfinite(wide)) {
      ASSERT_EQ(std::abs(wide), TypeParam::magnitude(magnitude)) << bits;
    }
  }
}

TYPED_TEST(NarrowFloat, EveryGapRoundsToNearestWithTiesToEven) {
  using T = typename TypeParam::Type;
  for (int below = 0; below < TypeParam::infinity_bits; ++below) {
    const auto start = static_cast<float>(TypeParam::magnitude(below));
    const auto middle =
        static_cast<float>((TypeParam::magnitude(below) + TypeParam::magnitude(below + 1)) / 2);
    const std::array<std::pair<float, int>, 5> cases = {{{start, below},
                                                         {std::nextafter(start, infinity), below},
                                                         {std::nextafter(middle, 0.0F), below},
                                                         {middle, below + below % 2},
                                                         {std::nextafter(middle, infinity), below + 1}}};
    for (const auto& [value, bits] : cases) {
      ASSERT_EQ(T(value).bits, bits) << value;
      ASSERT_EQ(T(-value).bits, bits | TypeParam::sign) << -value;
    }
  }
}

TYPED_TEST(NarrowFloat, EveryExponentRoundsToANeighbour) {
  for (std::uint32_t wide = 0; wide <= 0x7F800000; wide += 0x4000) {
    const auto value = std::bit_cast<float>(wide);
    const int bits = typename TypeParam::Type(value).bits;
    ASSERT_LE(bits, TypeParam::infinity_bits) << value;
    ASSERT_TRUE(bits == 0 || TypeParam::magnitude(bits - 1) < value) << value;
    ASSERT_TRUE(bits == TypeParam::infinity_bits || value < TypeParam::magnitude(bits + 1)) << value;
  }
}

TYPED_TEST(NarrowFloat, NanStaysNanWhateverItsPayload) {
  for (const std::uint32_t wide : {0x7F800001U, 0x7F808000U, 0x7FC00000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_GE(typename TypeParam::Type(std::bit_cast<float>(wide)).bits % TypeParam::sign,
              TypeParam::first_nan);
  }
}

TEST(Names, AreTheEnumerators) {
  EXPECT_EQ(to_string(DataType::int8), "int8");
  EXPECT_EQ(to_string(DataType::bfloat16), "bfloat16");
  EXPECT_EQ(to_string(DataType::float64), "float64");
  EXPECT_EQ(to_string(ReduceOp::avg), "avg");
  EXPECT_EQ(to_string(ReduceOp::bit_xor), "bit_xor");
  EXPECT_EQ(to_string(BackendKind::automatic), "auto");
  EXPECT_EQ(to_string(ErrorCode::system), "system");
  EXPECT_EQ(to_string(static_cast<DataType>(12)), "unknown");
  EXPECT_EQ(to_string(static_cast<ReduceOp>(-1)), "unknown");
}

template <class R>
concept CanIsend = requires(Communicator group) { group.isend(std::declval<R>(), 0); };
template <class R>
concept CanIrecv = requires(Communicator group) { group.irecv(std::declval<R>(), 0); };
template <class R>
concept CanSendInExchange = requires { Transfer::send(std::declval<R>(), 0); };
template <class R>
concept CanRecvInExchange = requires { Transfer::recv(std::declval<R>(), 0); };

template <class R>
constexpr bool sends_later = CanIsend<R> && CanSendInExchange<R>;
template <class R>
constexpr bool receives_later = CanIrecv<R> && CanRecvInExchange<R>;
template <class R>
constexpr bool is_refused = !CanIsend<R> && !CanIrecv<R> && !CanSendInExchange<R> && !CanRecvInExchange<R>;

using Floats = std::vector<float>;

static_assert(sends_later<Floats&> && sends_later<const Floats&> && sends_later<std::span<const float>>);
static_assert(sends_later<ConstBuffer> && sends_later<Buffer>);
static_assert(receives_later<Floats&> && receives_later<std::span<float>> && receives_later<Buffer>);
static_assert(is_refused<Floats> && is_refused<const Floats> && is_refused<std::array<int, 2>> &&
              is_refused<std::string>);
static_assert(!CanIrecv<const Floats&> && !CanIrecv<ConstBuffer> && !CanRecvInExchange<const Floats&>);

static_assert(std::is_convertible_v<Floats&, Buffer> &&
              std::is_convertible_v<const std::span<float>&, Buffer>);
static_assert(std::is_convertible_v<Floats, ConstBuffer> && std::is_convertible_v<Buffer, ConstBuffer>);
static_assert(!std::is_constructible_v<Buffer, const Floats&> &&
              !std::is_constructible_v<Buffer, std::span<const float>> &&
              !std::is_constructible_v<Buffer, ConstBuffer>);
static_assert(!std::is_constructible_v<ConstBuffer, std::vector<bool>&> &&
              !std::is_constructible_v<ConstBuffer, std::vector<std::int16_t>&> &&
              !std::is_constructible_v<ConstBuffer, std::vector<long double>&>);

static_assert(data_type_of<char>() == DataType::uint8 && data_type_of<std::byte>() == DataType::uint8 &&
              data_type_of<std::int8_t>() == DataType::int8 && data_type_of<unsigned>() == DataType::uint32 &&
              data_type_of<long long>() == DataType::int64 && data_type_of<Float16>() == DataType::float16);

TEST(Buffer, TakesItsTypeAndCountFromARange) {
  std::vector<BFloat16> values(5);
  const Buffer buffer = values;
  EXPECT_EQ(buffer.data(), values.data());
  EXPECT_EQ(buffer.count(), 5);
  EXPECT_EQ(buffer.size_bytes(), 10);
  EXPECT_EQ(buffer.type(), DataType::bfloat16);
  EXPECT_EQ(buffer.device(), Device::cpu());
}

}  // namespace
}  // namespace collectives
