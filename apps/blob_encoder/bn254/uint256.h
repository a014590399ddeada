// Integers of 256 bits. This header, field.h and curve.h compile for a GPU too.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BLOB_INLINE __host__ __device__ __forceinline__
#define BLOB_OUTLINED __host__ __device__ __noinline__
#else
#define BLOB_INLINE [[gnu::always_inline]] inline
#define BLOB_OUTLINED [[gnu::noinline]]
#endif

// GCC makes slow code of carries. The emulation of a GPU defines BLOB_PORTABLE to run what a GPU would.
#if defined(__x86_64__) && !defined(__CUDACC__) && !defined(BLOB_PORTABLE)
#define BLOB_X86
#include <cpuid.h>

#include <type_traits>
#endif

namespace blob {

__extension__ using Uint128 = unsigned __int128;

/// The lowest limb comes first.
struct Uint256 {
  std::uint64_t limbs[4];

  BLOB_INLINE constexpr bool operator==(const Uint256& other) const {
    return ((limbs[0] ^ other.limbs[0]) | (limbs[1] ^ other.limbs[1]) | (limbs[2] ^ other.limbs[2]) |
            (limbs[3] ^ other.limbs[3])) == 0;
  }

  /// Up to 32 bits from `first` on. Those past the end are zeros.
  BLOB_INLINE constexpr unsigned bits(unsigned first, unsigned count) const {
    const unsigned limb = first / 64;
    const Uint128 pair = (limb < 4 ? limbs[limb] : 0) | Uint128{limb < 3 ? limbs[limb + 1] : 0} << 64;
    return static_cast<unsigned>(pair >> first % 64 & ((std::uint64_t{1} << count) - 1));
  }

  /// Booth's recoding, in which a digit lies from -2^(width-1) to 2^(width-1) and needs no carry from the one
  /// before. The digits must reach beyond the highest set bit.
  BLOB_INLINE constexpr int signed_digit(unsigned index, unsigned width) const {
    const unsigned window = index == 0 ? bits(0, width) << 1 : bits(index * width - 1, width + 1);
    return static_cast<int>((window + 1) / 2) - static_cast<int>(window >> width << width);
  }
};

/// Modulo 2^256.
BLOB_INLINE constexpr void add_to(Uint256& sum, const Uint256& term) {
#ifdef BLOB_X86
  if (!std::is_constant_evaluated()) {
    asm("add %4, %0; adc %5, %1; adc %6, %2; adc %7, %3"
        : "+&r"(sum.limbs[0]), "+&r"(sum.limbs[1]), "+&r"(sum.limbs[2]), "+&r"(sum.limbs[3])
        : "rm"(term.limbs[0]), "rm"(term.limbs[1]), "rm"(term.limbs[2]), "rm"(term.limbs[3])
        : "cc");
    return;
  }
#endif
  Uint128 carry = 0;
  for (int at = 0; at < 4; ++at) {
    carry = (carry >> 64) + sum.limbs[at] + term.limbs[at];
    sum.limbs[at] = static_cast<std::uint64_t>(carry);
  }
}

/// Modulo 2^256. Returns all ones if that wraps, and otherwise zero.
BLOB_INLINE constexpr std::uint64_t subtract_from(Uint256& rest, const Uint256& term) {
  std::uint64_t borrow = 0;
#ifdef BLOB_X86
  if (!std::is_constant_evaluated()) {
    asm("sub %5, %0; sbb %6, %1; sbb %7, %2; sbb %8, %3; sbb %4, %4"
        : "+&r"(rest.limbs[0]), "+&r"(rest.limbs[1]), "+&r"(rest.limbs[2]), "+&r"(rest.limbs[3]), "+r"(borrow)
        : "rm"(term.limbs[0]), "rm"(term.limbs[1]), "rm"(term.limbs[2]), "rm"(term.limbs[3])
        : "cc");
    return borrow;
  }
#endif
  for (int at = 0; at < 4; ++at) {
    const Uint128 difference = Uint128{rest.limbs[at]} - term.limbs[at] - (borrow & 1);
    rest.limbs[at] = static_cast<std::uint64_t>(difference);
    borrow = static_cast<std::uint64_t>(difference >> 64);
  }
  return borrow;
}

BLOB_INLINE constexpr bool is_less(Uint256 a, const Uint256& b) { return subtract_from(a, b) != 0; }

/// A sum of products, which must stay below 2^320.
struct WideSum {
  BLOB_INLINE constexpr void add_product(const Uint256& a, std::uint64_t factor) {
    Uint128 carry = 0;
    for (int at = 0; at < 4; ++at) {
      carry = (carry >> 64) + low.limbs[at] + Uint128{a.limbs[at]} * factor;
      low.limbs[at] = static_cast<std::uint64_t>(carry);
    }
    top += static_cast<std::uint64_t>(carry >> 64);
  }
  BLOB_INLINE constexpr void drop_lowest_limb() {
    low = {{low.limbs[1], low.limbs[2], low.limbs[3], top}};
    top = 0;
  }

  Uint256 low{};
  std::uint64_t top = 0;
};

#ifdef BLOB_X86

inline const bool has_adx = [] {
  unsigned registers[4]{};
  __get_cpuid_count(7, 0, &registers[0], &registers[1], &registers[2], &registers[3]);
  return (registers[1] & bit_ADX) != 0 && (registers[1] & bit_BMI2) != 0;
}();

/// The same, with the products' low halves and high halves in two chains of carries. It needs `has_adx`.
struct AdxWideSum : WideSum {
  BLOB_INLINE void add_product(const Uint256& a, std::uint64_t factor) {
    std::uint64_t lower;
    std::uint64_t upper;
    asm("xor %k5, %k5;"
        "mulx %7, %5, %6; adox %5, %0; adcx %6, %1;"
        "mulx %8, %5, %6; adox %5, %1; adcx %6, %2;"
        "mulx %9, %5, %6; adox %5, %2; adcx %6, %3;"
        "mulx %10, %5, %6; adox %5, %3; adcx %6, %4;"
        "mov $0, %k5; adox %5, %4"
        : "+&r"(low.limbs[0]), "+&r"(low.limbs[1]), "+&r"(low.limbs[2]), "+&r"(low.limbs[3]), "+&r"(top),
          "=&r"(lower), "=&r"(upper)
        : "rm"(a.limbs[0]), "rm"(a.limbs[1]), "rm"(a.limbs[2]), "rm"(a.limbs[3]), "d"(factor)
        : "cc");
  }
};

#endif

/// a x b / 2^256, rounded down.
BLOB_INLINE constexpr Uint256 high_product(const Uint256& a, const Uint256& b) {
  WideSum sum;
  for (const std::uint64_t limb : b.limbs) {
    sum.add_product(a, limb);
    sum.drop_lowest_limb();
  }
  return sum.low;
}

}  // namespace blob
