// What is quicker for many elements at once.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "bn254/curve.h"
#include "bn254/ifma.h"

namespace blob {

/// values[i] *= factors[i]. They may be the same elements.
template <class F>
void multiply_all(std::span<F> values, const F* factors) {
  std::size_t at = 0;
  if constexpr (sizeof(F) == sizeof(Uint256))
    at = multiply_with_ifma(values.data(), factors, values.size(), F::modulus(), F::negated_inverse());
  for (; at < values.size(); ++at) values[at] = values[at] * factors[at];
}

/// With one inversion, since 1 / a is b / (a x b). None may be zero.
template <class F>
void invert_all(std::span<F> elements) {
  if (elements.size() == 1) elements[0] = elements[0].inverse();
  if (elements.size() <= 1) return;
  const std::span first = elements.first(elements.size() / 2);
  const std::span last = elements.last(first.size());
  // Any element in the middle goes along on its own.
  std::vector<F> products(elements.data(), last.data());
  multiply_all(std::span(products).first(first.size()), last.data());
  invert_all(std::span(products));
  if (elements.size() % 2 != 0) elements[first.size()] = products.back();
  std::ranges::swap_ranges(first, last);
  multiply_all(first, products.data());
  multiply_all(last, products.data());
}

template <class F>
std::vector<Affine<F>> to_affine(const std::vector<Jacobian<F>>& points) {
  std::vector<F> factors;
  factors.reserve(points.size());
  for (const Jacobian<F>& point : points) factors.push_back(point.is_infinity() ? F::one() : point.z);
  invert_all(std::span(factors));
  std::vector<Affine<F>> result(points.size());
  for (std::size_t at = 0; at < points.size(); ++at) {
    if (points[at].is_infinity()) continue;
    const F squared = factors[at].squared();
    result[at] = {points[at].x * squared, points[at].y * squared * factors[at]};
  }
  return result;
}

}  // namespace blob
