// The kernels that work on one row.
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_COMPUTE_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_COMPUTE_ROWS_INL_H
#undef COLLECTIVES_COMPUTE_ROWS_INL_H
#else
#define COLLECTIVES_COMPUTE_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstddef>

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using FloatVector = hn::Vec<Floats>;
inline constexpr std::size_t float_lanes = hn::MaxLanes(Floats());

/// Calls body(d, at) on whole vectors and then on single lanes, so that nothing past `count` is touched.
template <class Body>
HWY_INLINE void for_each_vector(std::size_t count, const Body& body) {
  std::size_t at = 0;
  for (; at + float_lanes <= count; at += float_lanes) body(Floats(), at);
  if constexpr (float_lanes > 1) {
    for (; at < count; ++at) body(hn::CappedTag<float, 1>(), at);
  }
}

/// e^x for x <= 0, within about 2 units in the last place. NaN stays NaN. What would be subnormal is 0.
template <class D>
HWY_INLINE hn::Vec<D> exp_of_negative(D d, hn::Vec<D> x) {
  // The sum leaves n = round(x / ln 2) in its low bits, with the bias of an exponent.
  const auto shifter = hn::Set(d, 0x1.8p23F + 127);
  const auto shifted = hn::MulAdd(x, hn::Set(d, 1.44269504F), shifter);
  const auto n = hn::Sub(shifted, shifter);
  // ln 2 is in two parts, of which the first has so few digits that its product is exact.
  const auto r = hn::MulAdd(n, hn::Set(d, 2.12194440e-4F), hn::MulAdd(n, hn::Set(d, -0.693359375F), x));
  auto series = hn::Set(d, 1.0F / 5040);
#pragma GCC unroll 7
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, hn::Set(d, coefficient));
  }
  const auto power = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -87.0F)), hn::Mul(series, power));
}

inline void rms_norm_row(const float* in, const float* scale, float epsilon, std::size_t count, float* out) {
  const Floats full;
  FloatVector squares = hn::Zero(full);
  std::size_t done = 0;
  for (; done + float_lanes <= count; done += float_lanes) {
    const FloatVector x = hn::LoadU(full, in + done);
    squares = hn::MulAdd(x, x, squares);
  }
  float total = hn::GetLane(hn::SumOfLanes(full, squares));
  for (; done < count; ++done) total += in[done] * in[done];
  const float factor = 1 / std::sqrt(total / static_cast<float>(count) + epsilon);
  for_each_vector(count, [&](auto d, std::size_t at) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(d, in + at), hn::Set(d, factor)), hn::LoadU(d, scale + at)), d,
               out + at);
  });
}

inline void turn_pairs(const float* cosines, const float* sines, std::size_t count, float* x, float* y) {
  for_each_vector(count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto cosine = hn::LoadU(d, cosines + at);
    const auto sine = hn::LoadU(d, sines + at);
    const auto old_x = hn::LoadU(d, x + at);
    const auto old_y = hn::LoadU(d, y + at);
    hn::StoreU(hn::NegMulAdd(old_y, sine, hn::Mul(old_x, cosine)), d, x + at);
    hn::StoreU(hn::MulAdd(old_x, sine, hn::Mul(old_y, cosine)), d, y + at);
  });
}

inline void gated_activation_row(const float* gate, const float* up, std::size_t count, float* out) {
  for_each_vector(count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto one = hn::Set(d, 1.0F);
    const auto x = hn::LoadU(d, gate + at);
    const auto small = exp_of_negative(d, hn::Neg(hn::Abs(x)));
    const auto sigmoid = hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
    hn::StoreU(hn::Mul(hn::Mul(x, sigmoid), hn::LoadU(d, up + at)), d, out + at);
  });
}

/// Few vectors hold a new best or a NaN, and only those are searched.
inline std::size_t arg_max_row(const float* in, std::size_t count) {
  const Floats d;
  std::size_t best = 0;
  for (std::size_t at = 0; at < count;) {
    const FloatVector largest = hn::Set(d, in[best]);
    while (at + float_lanes <= count && hn::AllTrue(d, hn::Le(hn::LoadU(d, in + at), largest)))
      at += float_lanes;
    for (const std::size_t end = std::min(at + float_lanes, count); at < end; ++at) {
      if (std::isnan(in[at])) return at;
      if (in[at] > in[best]) best = at;
    }
  }
  return best;
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
