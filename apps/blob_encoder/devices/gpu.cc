// A GPU gives each butterfly and each product of a point a thread. A ComputeDevice has the memory and the
// stream.
#include "cuda/gpu.h"

#include <collectives/compute.h>

#include "devices/devices.h"
#include "devices/kernels.h"
#include "devices/levels.h"

extern "C" const unsigned char blob_encoder_kernels[];

namespace blob {
namespace {

using collectives::detail::Gpu;
using collectives::detail::Kernel;

struct BlobKernels {
  collectives::detail::KernelLibrary library;
  COLLECTIVES_IMPORT_KERNEL(transform_symbols);
  COLLECTIVES_IMPORT_KERNEL(transform_points);
  COLLECTIVES_IMPORT_KERNEL(multiply_g1);
  COLLECTIVES_IMPORT_KERNEL(multiply_g2);
  COLLECTIVES_IMPORT_KERNEL(halve_g1);
  COLLECTIVES_IMPORT_KERNEL(halve_g2);
};

template <class T>
struct GpuArray {
  T* data() const { return static_cast<T*>(tensor.data.data()); }

  collectives::Tensor tensor;
};

class GpuDevices final : public TransformDevice, public ProofDevice {
 public:
  GpuDevices(const std::shared_ptr<const Gpu>& gpu, Progress& progress)
      : device_(collectives::Device::cuda(gpu->index())),
        kernels_{{gpu, blob_encoder_kernels}},
        progress_(progress) {}

  void transform(std::span<Fr> symbols, const Transform& transform) override {
    run_levels(kernels_.transform_symbols, symbols, transform);
  }
  void transform(std::span<G1> points, const Transform& transform) override {
    const std::size_t products = levels_of(transform).size() * (points.size() / 2);
    progress_.expect(products);
    run_levels(kernels_.transform_points, points, transform);
    progress_.advance(products);
  }
  std::vector<G1> msm(std::span<const G1Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    return sums_of(kernels_.multiply_g1, kernels_.halve_g1, points, scalars, terms);
  }
  std::vector<G2> msm(std::span<const G2Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    return sums_of(kernels_.multiply_g2, kernels_.halve_g2, points, scalars, terms);
  }

 private:
  template <class T>
  GpuArray<T> allocate(std::size_t count) {
    return {device_.allocate({static_cast<std::int64_t>(count * sizeof(T))}, collectives::DataType::uint8)};
  }

  template <class T>
  GpuArray<T> upload(std::span<const T> values) {
    GpuArray<T> array = allocate<T>(values.size());
    device_.copy({values.data(), values.size_bytes(), collectives::DataType::uint8}, array.tensor.data);
    return array;
  }

  template <class T>
  void download(const GpuArray<T>& array, std::span<T> values) {
    device_.copy({array.data(), values.size_bytes(), collectives::DataType::uint8, device_.device()},
                 {values.data(), values.size_bytes(), collectives::DataType::uint8});
  }

  template <class Signature, class... Arguments>
  void launch(const Kernel<Signature>& kernel, std::size_t count, Arguments... arguments) {
    const Gpu::Scope scope(kernels_.library.gpu());
    const auto blocks = static_cast<unsigned>((count + kernels::block_threads - 1) / kernels::block_threads);
    kernel({device_.stream(), dim3(blocks), kernels::block_threads}, count, arguments...);
  }

  template <class Butterflies, class T>
  void run_levels(const Butterflies& butterflies, std::span<T> values, const Transform& transform) {
    if (transform.long_size == transform.short_size) return;
    const GpuArray<Fr> twiddles = upload<Fr>(*twiddles_for(transform, values.size()));
    const GpuArray<T> array = upload<T>(values);
    for (const Level& level : levels_of(transform))
      launch(butterflies, values.size() / 2, array.data(), twiddles.data(), level);
    download(array, values);
  }

  template <class Multiply, class Halve, class F>
  std::vector<Jacobian<F>> sums_of(const Multiply& multiply, const Halve& halve,
                                   std::span<const Affine<F>> points, std::span<const Fr> scalars,
                                   std::size_t terms) {
    progress_.expect(points.size());
    std::vector<Jacobian<F>> sums(points.size() / terms);
    const auto bases = upload(points);
    const auto factors = upload(scalars);
    auto from = allocate<Jacobian<F>>(points.size());
    auto to = allocate<Jacobian<F>>(sums.size() * ((terms + 1) / 2));
    launch(multiply, points.size(), bases.data(), factors.data(), from.data());
    for (; terms > 1; terms = (terms + 1) / 2, std::swap(from, to))
      launch(halve, sums.size() * ((terms + 1) / 2), from.data(), terms, to.data());
    download(from, std::span(sums));
    progress_.advance(points.size());
    return sums;
  }

  collectives::compute::ComputeDevice device_;
  BlobKernels kernels_;
  Progress& progress_;
};

}  // namespace

Devices open_gpu(int index, Progress& progress) {
  const auto gpu = std::make_shared<const Gpu>(index);
  const Gpu::Scope scope(*gpu);
  const auto both = std::make_shared<GpuDevices>(gpu, progress);
  return {both, both};
}

}  // namespace blob
