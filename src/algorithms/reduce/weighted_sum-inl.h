// The kernel behind weighted_sum().
// Highway includes this file once per target, hence the toggling guard.
#if defined(COLLECTIVES_REDUCE_WEIGHTED_SUM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLECTIVES_REDUCE_WEIGHTED_SUM_INL_H
#undef COLLECTIVES_REDUCE_WEIGHTED_SUM_INL_H
#else
#define COLLECTIVES_REDUCE_WEIGHTED_SUM_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "algorithms/reduce/formats-inl.h"
#include "algorithms/reduce/kernel_table.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

/// Sums whole vectors of `d` from `at` on, and returns where it stopped.
template <class Format, class D>
HWY_INLINE std::size_t sum_terms_from(D d, std::size_t at, std::span<const Term> terms, std::size_t count,
                                      std::byte* out) {
  using Stored = typename Format::Stored;
  for (; count - at >= hn::Lanes(d); at += hn::Lanes(d)) {
    auto sum = hn::Zero(d);
    for (const auto& [values, weight] : terms)
      sum = hn::Add(
          sum, hn::Mul(Format::load(d, reinterpret_cast<const Stored*>(values) + at), hn::Set(d, weight)));
    hn::StoreU(Format::encode(d, sum), hn::Rebind<Stored, D>(), reinterpret_cast<Stored*>(out) + at);
  }
  return at;
}

/// The same from the start, for bfloat16's even and odd elements.
template <class D>
HWY_INLINE std::size_t sum_split_terms(D d, std::span<const Term> terms, std::size_t count, std::byte* out) {
  using Stored = Brain::Stored;
  std::size_t at = 0;
  for (; count - at >= 2 * hn::Lanes(d); at += 2 * hn::Lanes(d)) {
    auto even_sum = hn::Zero(d);
    auto odd_sum = hn::Zero(d);
    for (const auto& [values, weight] : terms) {
      auto even = hn::Zero(d);
      auto odd = hn::Zero(d);
      Brain::load_split(d, reinterpret_cast<const Stored*>(values) + at, even, odd);
      even_sum = hn::Add(even_sum, hn::Mul(even, hn::Set(d, weight)));
      odd_sum = hn::Add(odd_sum, hn::Mul(odd, hn::Set(d, weight)));
    }
    hn::StoreU(Brain::encode_split(d, even_sum, odd_sum), hn::Repartition<Stored, D>(),
               reinterpret_cast<Stored*>(out) + at);
  }
  return at;
}

template <class Format>
void weighted_sum_kernel(std::span<const Term> terms, std::size_t count, std::byte* out) {
  constexpr hn::ScalableTag<float> full;
  std::size_t at = 0;
  if constexpr (std::is_same_v<Format, Brain> && hn::MaxLanes(full) > 1) {
    // encode_split() cannot round a NaN with a weight's payload.
    if (std::ranges::none_of(terms, [](const Term& term) { return std::isnan(term.weight); }))
      at = sum_split_terms(full, terms, count, out);
  }
  at = sum_terms_from<Format>(full, at, terms, count, out);
  sum_terms_from<Format>(hn::CappedTag<float, 1>(), at, terms, count, out);
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
