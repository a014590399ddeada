#include "devices/kernels.h"

namespace blob::kernels {
namespace {

__device__ std::size_t own_item() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
__device__ void transform(std::size_t count, T* values, const Fr* twiddles, Level level) {
  if (const std::size_t pair = own_item(); pair < count)
    Butterfly<T>(values, level, pair, pair / level.half).run(twiddles);
}

template <class F>
__device__ void multiply(std::size_t count, const Affine<F>* points, const Fr* scalars,
                         Jacobian<F>* products) {
  if (const std::size_t at = own_item(); at < count)
    products[at] = Jacobian<F>::from(points[at]) * scalars[at];
}

template <class Point>
__device__ void halve(std::size_t count, const Point* from, std::size_t terms, Point* to) {
  const std::size_t at = own_item();
  if (at >= count) return;
  const std::size_t pairs = (terms + 1) / 2;
  const std::size_t term = at % pairs * 2;
  const Point* const pair = from + at / pairs * terms + term;
  to[at] = term + 1 < terms ? pair[0] + pair[1] : pair[0];
}

}  // namespace

BLOB_KERNEL void transform_symbols(std::size_t count, Fr* values, const Fr* twiddles, Level level) {
  transform(count, values, twiddles, level);
}
BLOB_KERNEL void transform_points(std::size_t count, G1* values, const Fr* twiddles, Level level) {
  transform(count, values, twiddles, level);
}

BLOB_KERNEL void multiply_g1(std::size_t count, const G1Affine* points, const Fr* scalars, G1* products) {
  multiply(count, points, scalars, products);
}
BLOB_KERNEL void multiply_g2(std::size_t count, const G2Affine* points, const Fr* scalars, G2* products) {
  multiply(count, points, scalars, products);
}

BLOB_KERNEL void halve_g1(std::size_t count, const G1* from, std::size_t terms, G1* to) {
  halve(count, from, terms, to);
}
BLOB_KERNEL void halve_g2(std::size_t count, const G2* from, std::size_t terms, G2* to) {
  halve(count, from, terms, to);
}

}  // namespace blob::kernels
