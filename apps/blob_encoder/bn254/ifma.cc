#include "bn254/ifma.h"

#ifdef __x86_64__

#include <immintrin.h>

#define BLOB_IFMA [[gnu::target("avx512f,avx512ifma")]]

namespace blob {
namespace {

/// A lane for each of eight numbers.
using Lanes [[gnu::vector_size(64)]] = std::uint64_t;
constexpr std::uint64_t digit_mask = (std::uint64_t{1} << 52) - 1;

/// Splits two vectors into their even and their odd lanes.
BLOB_IFMA inline void unzip(Lanes& a, Lanes& b) {
  const Lanes even = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14);
  b = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
  a = even;
}
BLOB_IFMA inline void zip(Lanes& a, Lanes& b) {
  const Lanes first = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  b = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
  a = first;
}

/// In five digits of 52 bits.
struct Digits {
  Lanes of[5];
};

/// The numbers times 2^shift.
template <int shift>
BLOB_IFMA inline Digits to_digits(Lanes a, Lanes b, Lanes c, Lanes d) {
  return {{a << shift & digit_mask, (a >> (52 - shift) | b << (12 + shift)) & digit_mask,
           (b >> (40 - shift) | c << (24 + shift)) & digit_mask,
           (c >> (28 - shift) | d << (36 + shift)) & digit_mask, d >> (16 - shift)}};
}

template <int shift>
BLOB_IFMA inline Digits load_digits(const Uint256* from) {
  auto a = Lanes(_mm512_loadu_si512(from));
  auto b = Lanes(_mm512_loadu_si512(from + 2));
  auto c = Lanes(_mm512_loadu_si512(from + 4));
  auto d = Lanes(_mm512_loadu_si512(from + 6));
  unzip(a, b);
  unzip(c, d);
  unzip(a, c);
  unzip(b, d);
  return to_digits<shift>(a, b, c, d);
}

BLOB_IFMA inline void store_digits(const Digits& number, Uint256* to) {
  Lanes a = number.of[0] | number.of[1] << 52;
  Lanes b = number.of[1] >> 12 | number.of[2] << 40;
  Lanes c = number.of[2] >> 24 | number.of[3] << 28;
  Lanes d = number.of[3] >> 36 | number.of[4] << 16;
  zip(a, c);
  zip(b, d);
  zip(a, b);
  zip(c, d);
  _mm512_storeu_si512(to, __m512i(a));
  _mm512_storeu_si512(to + 2, __m512i(b));
  _mm512_storeu_si512(to + 4, __m512i(c));
  _mm512_storeu_si512(to + 6, __m512i(d));
}

BLOB_IFMA inline Lanes add_low_half(Lanes sum, Lanes a, Lanes b) {
  return Lanes(_mm512_madd52lo_epu64(__m512i(sum), __m512i(a), __m512i(b)));
}

/// The sums have 12 bits to spare, so nothing is carried.
BLOB_IFMA inline void add_product(Lanes* sums, const Digits& number, Lanes digit) {
#pragma GCC unroll 5
  for (int at = 0; at < 5; ++at) {
    sums[at] = add_low_half(sums[at], number.of[at], digit);
    sums[at + 1] =
        Lanes(_mm512_madd52hi_epu64(__m512i(sums[at + 1]), __m512i(number.of[at]), __m512i(digit)));
  }
}

/// a x b / 2^260.
BLOB_IFMA inline Digits montgomery(const Digits& a, const Digits& b, const Digits& modulus, Lanes inverse) {
  Lanes sums[10]{};
#pragma GCC unroll 5
  for (int at = 0; at < 5; ++at) {
    add_product(sums + at, a, b.of[at]);
    add_product(sums + at, modulus, add_low_half(Lanes{}, sums[at], inverse));
    sums[at + 1] += sums[at] >> 52;
  }
  Digits whole;
  Digits reduced;
  Lanes borrow{};
#pragma GCC unroll 5
  for (int at = 0; at < 5; ++at) {
    if (at > 0) sums[5 + at] += sums[4 + at] >> 52;
    whole.of[at] = sums[5 + at] & digit_mask;
    reduced.of[at] = whole.of[at] - modulus.of[at] - borrow;
    borrow = reduced.of[at] >> 63;
  }
#pragma GCC unroll 5
  for (int at = 0; at < 5; ++at) whole.of[at] = borrow != 0 ? whole.of[at] : reduced.of[at] & digit_mask;
  return whole;
}

BLOB_IFMA void multiply_by_eights(Uint256* values, const Uint256* factors, std::size_t count,
                                  const Uint256& modulus, std::uint64_t negated_inverse) {
  const Digits prime = to_digits<0>(Lanes{} + modulus.limbs[0], Lanes{} + modulus.limbs[1],
                                    Lanes{} + modulus.limbs[2], Lanes{} + modulus.limbs[3]);
  // The factors' 2^4 makes up for dividing by 2^260 and not by 2^256.
  for (std::size_t at = 0; at < count; at += 8) {
    store_digits(montgomery(load_digits<0>(values + at), load_digits<4>(factors + at), prime,
                            Lanes{} + negated_inverse),
                 values + at);
  }
}

}  // namespace

std::size_t multiply_with_ifma(void* values, const void* factors, std::size_t count, const Uint256& modulus,
                               std::uint64_t negated_inverse) {
  if (!__builtin_cpu_supports("avx512ifma")) return 0;
  multiply_by_eights(static_cast<Uint256*>(values), static_cast<const Uint256*>(factors), count / 8 * 8,
                     modulus, negated_inverse);
  return count / 8 * 8;
}

}  // namespace blob

#else

std::size_t blob::multiply_with_ifma(void*, const void*, std::size_t, const Uint256&, std::uint64_t) {
  return 0;
}

#endif
