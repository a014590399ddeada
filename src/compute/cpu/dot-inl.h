// Dot products of quads, which are exact with any instructions. Each lane of `codes` has four codes of
// weights, and each lane of `quads` the same four signed activations. Highway includes this file once per
// target, hence the toggling guard.
#if defined(COLLECTIVES_COMPUTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_COMPUTE_DOT_INL_H
#undef COLLECTIVES_COMPUTE_DOT_INL_H
#else
#define COLLECTIVES_COMPUTE_DOT_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

#include "compute/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using IntegerVector = hn::Vec<Integers>;

HWY_INLINE IntegerVector in_each_byte(std::uint8_t byte) {
  return hn::Set(Integers(), static_cast<std::int32_t>(0x01010101U * byte));
}

// A Dot has add(), which takes `run` vectors of each side. If it `centers`, it takes 128 off each code.
// Dot<bits, true> uses an instruction that the caller must have found on this CPU. That is in assembly,
// because Highway's targets do not set such CPUs apart.

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

struct VnniDot {
  static constexpr std::size_t run = 1;
  static constexpr bool centers = false;

  static HWY_INLINE IntegerVector add(IntegerVector sums, const IntegerVector* codes,
                                      const IntegerVector* quads) {
    auto raw = sums.raw;
#if HWY_TARGET == HWY_AVX2
    // Without the prefix, the assembler would choose AVX-512's encoding.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(codes->raw), "x"(quads->raw));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(codes->raw), "v"(quads->raw));
#endif
    return IntegerVector{raw};
  }
};

#endif

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

template <int bits, bool has_instruction>
using Dot = VnniDot;

#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4

#if HWY_TARGET == HWY_AVX2
#define COLLECTIVES_X86(name) _mm256_##name
#else
#define COLLECTIVES_X86(name) _mm_##name
#endif

/// Pairs of products add up in 16 bits, for as long a run as cannot overflow.
template <std::size_t Run>
struct PairDot {
  static constexpr std::size_t run = Run;
  /// Even one pair would overflow with unsigned codes of 8 bits, so their signs move to the activations.
  static constexpr bool centers = run == 1;

  static HWY_INLINE IntegerVector add(IntegerVector sums, const IntegerVector* codes,
                                      const IntegerVector* quads) {
    auto pairs = hn::Zero(Integers()).raw;
    if constexpr (centers) {
      const auto weights = hn::Xor(*codes, in_each_byte(0x80)).raw;
      pairs = COLLECTIVES_X86(maddubs_epi16)(COLLECTIVES_X86(abs_epi8)(weights),
                                             COLLECTIVES_X86(sign_epi8)(quads->raw, weights));
    } else {
#pragma GCC unroll 4
      for (std::size_t at = 0; at < run; ++at)
        pairs =
            COLLECTIVES_X86(add_epi16)(pairs, COLLECTIVES_X86(maddubs_epi16)(codes[at].raw, quads[at].raw));
    }
    return hn::Add(sums, IntegerVector{COLLECTIVES_X86(madd_epi16)(pairs, COLLECTIVES_X86(set1_epi16)(1))});
  }
};

#undef COLLECTIVES_X86

constexpr std::size_t longest_run(int bits) { return bits == 8 ? 1 : bits == 6 ? 2 : 4; }

#if HWY_TARGET == HWY_AVX2
template <int bits, bool has_instruction>
using Dot = std::conditional_t<has_instruction, VnniDot, PairDot<longest_run(bits)> >;
#else
template <int bits, bool has_instruction>
using Dot = PairDot<longest_run(bits)>;
#endif

#elif HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128

template <bool Centers, bool has_instruction>
struct NeonDot {
  static constexpr std::size_t run = 1;
  static constexpr bool centers = Centers;

  static HWY_INLINE IntegerVector add(IntegerVector sums, const IntegerVector* codes,
                                      const IntegerVector* quads) {
    const int8x16_t left = vreinterpretq_s8_s32((centers ? hn::Xor(*codes, in_each_byte(0x80)) : *codes).raw);
    const int8x16_t right = vreinterpretq_s8_s32(quads->raw);
    int32x4_t raw = sums.raw;
    if constexpr (has_instruction) {
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(raw) : "w"(left), "w"(right));
    } else {
      const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
      raw = vpadalq_s16(raw, vpaddq_s16(low, vmull_high_s8(left, right)));
    }
    return IntegerVector(raw);
  }
};

template <int bits, bool has_instruction>
using Dot = NeonDot<bits == 8, has_instruction>;

#else

struct PlainDot {
  static constexpr std::size_t run = 1;
  static constexpr bool centers = false;

  template <int byte = 0>
  static HWY_INLINE IntegerVector add(IntegerVector sums, const IntegerVector* codes,
                                      const IntegerVector* quads) {
    const auto code = hn::And(hn::ShiftRight<8 * byte>(*codes), hn::Set(Integers(), 0xFF));
    sums = hn::Add(sums, hn::Mul(code, hn::ShiftRight<24>(hn::ShiftLeft<24 - 8 * byte>(*quads))));
    if constexpr (byte < 3) return add<byte + 1>(sums, codes, quads);
    return sums;
  }
};

template <int bits, bool has_instruction>
using Dot = PlainDot;

#endif

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
