// The reductions on vectors: each input is prepared, then combined, and the result is finished.
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_REDUCE_OPERATORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_REDUCE_OPERATORS_INL_H
#undef COLLECTIVES_REDUCE_OPERATORS_INL_H
#else
#define COLLECTIVES_REDUCE_OPERATORS_INL_H
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

struct Operator {
  template <class D>
  HWY_INLINE hn::Vec<D> prepare(D /*d*/, hn::Vec<D> v) const {
    return v;
  }
  template <class D>
  HWY_INLINE hn::Vec<D> finish(D /*d*/, hn::Vec<D> v) const {
    return v;
  }
};

struct Sum : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::Add(a, b);
  }
};

struct Product : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D d, hn::Vec<D> a, hn::Vec<D> b) {
    using T = hn::TFromD<D>;
    if constexpr (std::is_integral_v<T> && hn::MaxLanes(D()) == 1) {
      return hn::Set(d, static_cast<T>(hn::GetLane(a) * hn::GetLane(b)));
    } else if constexpr (sizeof(T) == 1) {  // x86 multiplies nothing narrower than 16 bits
      const hn::Repartition<std::uint16_t, D> d16;
      const auto high_byte = hn::Set(d16, 0xFF00);
      const auto even = hn::Mul(hn::BitCast(d16, a), hn::BitCast(d16, b));
      const auto odd =
          hn::Mul(hn::ShiftRight<8>(hn::BitCast(d16, a)), hn::And(hn::BitCast(d16, b), high_byte));
      return hn::BitCast(d, hn::Or(hn::AndNot(high_byte, even), odd));
    } else {
      return hn::Mul(a, b);
    }
  }
};

struct Min : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    if constexpr (std::is_floating_point_v<hn::TFromD<D>>) {
      // Where neither is less their bits are merged, which keeps a NaN a NaN and prefers -0 to +0.
      return hn::Or(hn::IfThenZeroElse(hn::Lt(b, a), a), hn::IfThenZeroElse(hn::Lt(a, b), b));
    } else {
      return hn::Min(a, b);
    }
  }
};

struct Max : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D d, hn::Vec<D> a, hn::Vec<D> b) {
    if constexpr (std::is_floating_point_v<hn::TFromD<D>>) {
      return hn::Neg(Min::combine(d, hn::Neg(a), hn::Neg(b)));
    } else {
      return hn::Max(a, b);
    }
  }
};

struct BitAnd : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::And(a, b);
  }
};

struct BitOr : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::Or(a, b);
  }
};

struct BitXor : Operator {
  template <class D>
  static HWY_INLINE hn::Vec<D> combine(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::Xor(a, b);
  }
};

/// The average of floats, by a true division: multiplying by a reciprocal would round twice.
struct Average : Sum {
  HWY_INLINE Average(double divisor, std::size_t /*inputs*/) : divisor_(divisor) {}

  template <class D>
  HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> v) const {
    return hn::Div(v, hn::Set(d, static_cast<hn::TFromD<D>>(divisor_)));
  }

 private:
  double divisor_;
};

/// bfloat16 has float32's range, so its sum needs headroom. Scaling the inputs and the divisor by one
/// power of two changes no digit: float32 has 16 more bits below bfloat16's smallest subnormal.
struct ScaledAverage : Average {
  HWY_INLINE ScaledAverage(double divisor, std::size_t inputs)
      : Average(divisor * scale_for(inputs), inputs), scale_(scale_for(inputs)) {}

  template <class D>
  HWY_INLINE hn::Vec<D> prepare(D d, hn::Vec<D> v) const {
    return hn::Mul(v, hn::Set(d, scale_));
  }

 private:
  static HWY_INLINE float scale_for(std::size_t inputs) {
    return 1 / static_cast<float>(std::bit_ceil(inputs));
  }

  float scale_;
};

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
