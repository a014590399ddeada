// How each element type travels between memory (Stored) and the lanes that accumulate it (Lane).
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_REDUCE_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_REDUCE_FORMATS_INL_H
#undef COLLECTIVES_REDUCE_FORMATS_INL_H
#else
#define COLLECTIVES_REDUCE_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/small_float.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Which NaN an instruction returns depends on the CPU and on the order of its operands.
template <class D>
HWY_INLINE hn::Vec<D> canonical(D d, hn::Vec<D> v) {
  using T = hn::TFromD<D>;
  if constexpr (std::is_floating_point_v<T>) {
    return hn::IfThenElse(hn::IsNaN(v), hn::Set(d, std::numeric_limits<T>::quiet_NaN()), v);
  } else {
    return v;
  }
}

/// bits / 2^shift with ties to even, before the shift is made.
template <int shift, class D>
HWY_INLINE hn::Vec<D> add_rounding(D d, hn::Vec<D> bits) {
  const auto odd = hn::And(hn::ShiftRight<shift>(bits), hn::Set(d, 1));
  return hn::Add(hn::Add(bits, hn::Set(d, (1 << (shift - 1)) - 1)), odd);
}

template <class T>
struct Native {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> encode(D d, hn::Vec<D> v) {
    return canonical(d, v);
  }
};

template <class Format>
struct SmallFloat {
  using Stored = typename Format::Bits;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, hn::LoadU(hn::Rebind<Stored, D>(), from));
    const auto magnitude = hn::And(bits, hn::Set(di, Format::sign - 1));
    const auto shifted = hn::BitCast(d, hn::ShiftLeft<Format::mantissa_shift>(magnitude));
    const auto finite =
        hn::BitCast(di, hn::Mul(shifted, hn::BitCast(d, hn::Set(di, Format::rebias + (127 << 23)))));
    const auto special =
        hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, Format::overflow - 1)), hn::Set(di, 0x7F800000));
    const auto sign = hn::ShiftLeft<Format::sign_shift>(hn::Xor(bits, magnitude));
    return hn::BitCast(d, hn::Or(hn::Or(finite, special), sign));
  }
  template <class D>
  static HWY_INLINE auto encode(D d, hn::Vec<D> v) {
    constexpr int shift = Format::mantissa_shift;
    constexpr std::int32_t least_normal = Format::rebias + (1 << 23);
    const hn::RebindToSigned<D> di;
    const auto bits = hn::BitCast(di, v);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFFFFFF));
    const auto rebased = hn::Sub(magnitude, hn::Set(di, Format::rebias));
    const auto normal =
        hn::Min(hn::ShiftRight<shift>(add_rounding<shift>(di, rebased)), hn::Set(di, Format::overflow));
    // The last place of this number is the smallest subnormal, so adding it does the rounding.
    const auto anchor = hn::Set(di, least_normal + (shift << 23));
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, magnitude), hn::BitCast(d, anchor))), anchor);
    const auto sign = hn::And(hn::ShiftRight<Format::sign_shift>(bits), hn::Set(di, Format::sign));
    const auto number = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, least_normal)), subnormal, normal);
    const auto nan = hn::Set(di, Format::nan);
    const auto is_nan = hn::Or(hn::Gt(magnitude, hn::Set(di, 0x7F800000)), hn::Eq(number, nan));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::IfThenElse(is_nan, nan, hn::Or(sign, number)));
  }
};

// A better target has a lower number, so these ranges also hold the targets that a later Highway adds.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)

struct Half {
  using Stored = hwy::float16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), from));
  }
  template <class D>
  static HWY_INLINE auto encode(D d, hn::Vec<D> v) {
    return hn::DemoteTo(hn::Rebind<Stored, D>(), canonical(d, v));
  }
};

#else

/// Without instructions for it, Highway's own conversions truncate and lose infinity and NaN.
using Half = SmallFloat<Float16Format>;

#endif

/// Highway's own demotion to bfloat16 truncates.
struct Brain {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToUnsigned<D> du;
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(du, hn::LoadU(hn::Rebind<Stored, D>(), from))));
  }
  template <class D>
  static HWY_INLINE auto encode(D d, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> du;
    const auto rounded = hn::ShiftRight<16>(add_rounding<16>(du, hn::BitCast(du, canonical(d, v))));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::BitCast(hn::RebindToSigned<D>(), rounded));
  }

  /// A whole vector of elements, as its even and its odd ones. Nothing has to cross a lane.
  template <class D>
  static HWY_INLINE void load_split(D d, const Stored* from, hn::Vec<D>& even, hn::Vec<D>& odd) {
    const hn::RebindToUnsigned<D> du;
    const auto pairs = hn::BitCast(du, hn::LoadU(hn::Repartition<Stored, D>(), from));
    even = hn::BitCast(d, hn::ShiftLeft<16>(pairs));
    odd = hn::BitCast(d, hn::And(pairs, hn::Set(du, 0xFFFF0000)));
  }
  /// A NaN here has an input's payload or none, so its low half is zero and rounding leaves it a NaN.
  template <class D>
  static HWY_INLINE auto encode_split(D /*d*/, hn::Vec<D> even, hn::Vec<D> odd) {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<std::int16_t, D> d16;
    const auto kept =
        hn::OddEven(hn::BitCast(d16, odd), hn::BitCast(d16, hn::ShiftRight<16>(hn::BitCast(du, even))));
    const auto dropped =
        hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(hn::BitCast(du, odd))), hn::BitCast(d16, even));
    // It rounds up above one half, 0x8000, and an odd last bit lifts a tie above that.
    const auto tipped = hn::OrAnd(dropped, kept, hn::Set(d16, 1));
    const auto rounds_up = hn::Gt(hn::Xor(tipped, hn::Set(d16, -0x8000)), hn::Zero(d16));
    const auto bits = hn::Sub(kept, hn::VecFromMask(d16, rounds_up));
    const auto is_nan = hn::Gt(hn::And(bits, hn::Set(d16, 0x7FFF)), hn::Set(d16, 0x7F80));
    return hn::BitCast(hn::Repartition<Stored, D>(), hn::IfThenElse(is_nan, hn::Set(d16, 0x7FC0), bits));
  }
};

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
