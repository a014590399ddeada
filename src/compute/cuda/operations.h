// Turns each operation into launches.
#pragma once

#include "compute/cuda/blas.h"
#include "compute/engine.h"

namespace collectives::detail {

struct GpuWeights : WeightStore {
  /// Row-major. A row is a PackedTable's, or else is padded with zeros to a multiple of `input_group`.
  std::shared_ptr<std::byte> memory;
  std::size_t stride_bytes = 0;
};

struct GpuCache : CacheStore {
  std::shared_ptr<std::byte> memory;
  kernels::Cache layout{};
};

/// The one workspace has a fixed size and address, and an operation that needs more works in pieces. So
/// nothing is allocated later, and no graph is left pointing at a workspace that has moved.
class GpuOperations {
 public:
  using ConstMatrix = compute::ConstMatrix;
  using Matrix = compute::Matrix;

  /// Needs a Gpu::Scope. The queue must outlive it, and be waited for before it is destroyed.
  explicit GpuOperations(GpuQueue& queue);

  std::shared_ptr<GpuWeights> make_weights(const WeightShape& shape);
  std::shared_ptr<GpuCache> make_kv_cache(const compute::KvCacheShape& shape);

  void multiply(ConstMatrix in, const GpuWeights& weights, Matrix out,
                const compute::MultiplyOptions& options);
  void embed(ConstBuffer table, const std::int32_t* ids, Matrix out);
  void rms_norm(ConstMatrix in, const float* scale, float epsilon, Matrix out);
  void rotate(Matrix heads, const std::int32_t* positions, const float* frequencies, std::size_t head_size,
              float scale);
  void attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values, const std::int32_t* sequences,
              const std::int32_t* positions, const GpuCache& cache, Matrix out);
  void gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out);
  void arg_max(ConstMatrix in, std::int32_t* out);

  /// Throws invalid_argument, once, if a kernel that has run met an index out of range.
  void report_fault();

 private:
  struct Kernels {
    KernelLibrary library;
    COLLECTIVES_IMPORT_KERNEL(arg_max);
    COLLECTIVES_IMPORT_KERNEL(attend_64);
    COLLECTIVES_IMPORT_KERNEL(attend_128);
    COLLECTIVES_IMPORT_KERNEL(attend_256);
    COLLECTIVES_IMPORT_KERNEL(attend_512);
    COLLECTIVES_IMPORT_KERNEL(attend_float16_prompt_64);
    COLLECTIVES_IMPORT_KERNEL(attend_float16_prompt_128);
    COLLECTIVES_IMPORT_KERNEL(attend_float32_prompt_64);
    COLLECTIVES_IMPORT_KERNEL(attend_float32_prompt_128);
    COLLECTIVES_IMPORT_KERNEL(embed);
    COLLECTIVES_IMPORT_KERNEL(gated_activation);
    COLLECTIVES_IMPORT_KERNEL(join_products);
    COLLECTIVES_IMPORT_KERNEL(merge_shares);
    COLLECTIVES_IMPORT_KERNEL(multiply_1);
    COLLECTIVES_IMPORT_KERNEL(multiply_2);
    COLLECTIVES_IMPORT_KERNEL(multiply_4);
    COLLECTIVES_IMPORT_KERNEL(multiply_packed_1);
    COLLECTIVES_IMPORT_KERNEL(multiply_packed_2);
    COLLECTIVES_IMPORT_KERNEL(multiply_packed_4);
    COLLECTIVES_IMPORT_KERNEL(rms_norm);
    COLLECTIVES_IMPORT_KERNEL(rotate);
    COLLECTIVES_IMPORT_KERNEL(split_rows);
    COLLECTIVES_IMPORT_KERNEL(store_keys_and_values);
    COLLECTIVES_IMPORT_KERNEL(unpack_rows);
  };

  void multiply_few(ConstMatrix in, const GpuWeights& weights, const float* bias, bool accumulate,
                    Matrix out);
  void multiply_many(ConstMatrix in, const GpuWeights& weights, const float* bias, bool accumulate,
                     Matrix out);
  void attend_prompt(const GpuQueue::Turn& turn, ConstMatrix queries, const std::int32_t* sequences,
                     const std::int32_t* positions, const kernels::Cache& cache,
                     const kernels::AttentionShape& shape, std::uint8_t* pending, Matrix out);
  kernels::Fault fault() const noexcept { return {reinterpret_cast<std::uint64_t*>(fault_.get())}; }

  GpuQueue& queue_;
  Kernels kernels_;
  Blas blas_;
  std::shared_ptr<std::byte> workspace_;
  std::shared_ptr<std::byte> fault_;
};

}  // namespace collectives::detail
