// What a kind of device implements. ComputeDevice has checked every shape, type and device before it calls an
// engine, and never calls it with no rows, so an engine checks only the indices that lie in its memory.
#pragma once

#include <collectives/compute.h>

#include <limits>

#include "compute/block_formats.h"

namespace collectives::detail {

/// No count of rows, columns, outputs, inputs, sequences or positions exceeds it, nor does a stride.
inline constexpr std::size_t max_extent = std::numeric_limits<std::int32_t>::max();
/// Of a KV cache, so that an engine can keep a head on a stack or in shared memory.
inline constexpr std::size_t max_head_size = 512;

struct WeightShape {
  /// Of a row as write_rows() takes it.
  std::size_t row_bytes() const {
    if (!quantization) return inputs * size_of(type);
    return inputs / block_format(*quantization).weights() * block_format(*quantization).bytes;
  }

  std::size_t outputs = 0;
  std::size_t inputs = 0;
  /// uint8 if they are quantised.
  DataType type = DataType::float32;
  std::optional<compute::Quantization> quantization{};
};

/// An engine derives its own stores from these.
struct WeightStore : WeightShape {
  virtual ~WeightStore() = default;

  Device device = Device::cpu();
};

struct CacheStore {
  virtual ~CacheStore() = default;

  Device device = Device::cpu();
  compute::KvCacheShape shape{};
};

/// Any threads may call it at once. What it makes may outlive it, and may be used by another engine of the
/// same Device. ComputeDevice fills in the stores' fields above.
class Engine {
 public:
  using ConstMatrix = compute::ConstMatrix;
  using Matrix = compute::Matrix;

  virtual ~Engine() = default;

  virtual Device device() const noexcept = 0;
  virtual std::string description() const = 0;
  virtual Stream stream() const noexcept = 0;
  virtual void synchronize() = 0;

  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  virtual void copy(ConstBuffer from, Buffer to) = 0;
  virtual std::shared_ptr<WeightStore> make_weights(const WeightShape& shape) = 0;
  virtual void write_rows(WeightStore& weights, std::size_t first_row, ConstBuffer rows) = 0;
  virtual std::shared_ptr<CacheStore> make_kv_cache(const compute::KvCacheShape& shape) = 0;

  virtual void multiply(ConstMatrix in, const WeightStore& weights, Matrix out,
                        const compute::MultiplyOptions& options) = 0;
  virtual void embed(ConstBuffer table, const std::int32_t* ids, Matrix out) = 0;
  virtual void rms_norm(ConstMatrix in, const float* scale, float epsilon, Matrix out) = 0;
  virtual void rotate(Matrix heads, const std::int32_t* positions, const float* frequencies,
                      std::size_t head_size, float scale) = 0;
  virtual void attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values,
                      const std::int32_t* sequences, const std::int32_t* positions, CacheStore& cache,
                      Matrix out) = 0;
  virtual void gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) = 0;
  virtual void arg_max(ConstMatrix in, std::int32_t* out) = 0;

  /// Returns what replays them.
  virtual std::function<void()> record(std::function<void()> operations) = 0;
};

std::shared_ptr<Engine> make_cpu_engine(int threads);
/// Throws `unavailable`, saying why, if that GPU cannot be used.
std::shared_ptr<Engine> make_cuda_engine(int index);

}  // namespace collectives::detail
