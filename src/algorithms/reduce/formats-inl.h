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
struct Half {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, hn::LoadU(hn::Rebind<Stored, D>(), from));
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFF));
    const auto shifted = hn::ShiftLeft<13>(magnitude);
    const auto finite = hn::BitCast(di, hn::Mul(hn::BitCast(d, shifted), hn::Set(d, 0x1p112F)));
    const auto special = hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, 0x7BFF)), hn::Set(di, 0x7F800000));
    const auto sign = hn::ShiftLeft<16>(hn::Xor(bits, magnitude));
    return hn::BitCast(d, hn::Or(hn::Or(finite, special), sign));
  }
  template <class D>
  static HWY_INLINE auto encode(D d, hn::Vec<D> v) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::BitCast(di, v);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFFFFFF));
    const auto rebased = hn::Sub(magnitude, hn::Set(di, 112 << 23));
    const auto normal = hn::Min(hn::ShiftRight<13>(add_rounding<13>(di, rebased)), hn::Set(di, 0x7C00));
    // The last place of 0.5 is the smallest subnormal half, so this addition does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, magnitude), half)), hn::BitCast(di, half));
    const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
    const auto number =
        hn::Or(sign, hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 113 << 23)), subnormal, normal));
    const auto is_nan = hn::Gt(magnitude, hn::Set(di, 0x7F800000));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::IfThenElse(is_nan, hn::Set(di, 0x7E00), number));
  }
};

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
