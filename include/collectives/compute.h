// The operations of a transformer layer, on a CPU or a GPU. Link to collectives::compute.
#pragma once

#include <collectives/buffer.h>
#include <collectives/matrix.h>
#include <collectives/quantization.h>
#include <collectives/task_group.h>
#include <collectives/tensor.h>
#include <collectives/types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace collectives::detail {
class Engine;
struct WeightShape;
struct WeightStore;
struct CacheStore;
}  // namespace collectives::detail

namespace collectives::compute {

/// A matrix of `outputs` rows and `inputs` columns, in its stored type and in the layout that its device
/// multiplies fastest. Copies share the elements.
class Weights {
 public:
  Weights() noexcept = default;

  std::size_t outputs() const noexcept;
  std::size_t inputs() const noexcept;
  /// uint8 if they are quantised.
  DataType type() const noexcept;
  std::optional<Quantization> quantization() const noexcept;

 private:
  friend class ComputeDevice;
  std::shared_ptr<detail::WeightStore> store_;
};

struct KvCacheShape {
  std::size_t sequences = 0;
  /// Positions per sequence.
  std::size_t capacity = 0;
  /// Heads of keys and values. Each serves an equal run of the query heads.
  std::size_t kv_heads = 0;
  std::size_t head_size = 0;
  /// float32, or float16, to which keys and values are then rounded before any row attends to them.
  DataType type = DataType::float32;
};

/// One layer's keys and values. On a CPU, positions take memory once they are written. Copies share the
/// elements.
class KvCache {
 public:
  KvCache() noexcept = default;

  KvCacheShape shape() const noexcept;

 private:
  friend class ComputeDevice;
  std::shared_ptr<detail::CacheStore> store_;
};

struct MultiplyOptions {
  /// Empty, or one float32 for each output.
  ConstBuffer bias{};
  /// Adds the product to what `out` holds, as a residual connection does.
  bool accumulate = false;
};

/// Operations to be run again and again on the same memory. See ComputeDevice::record().
class Recording {
 public:
  Recording() noexcept = default;

  explicit operator bool() const noexcept { return static_cast<bool>(replay_); }
  void replay() const;

 private:
  friend class ComputeDevice;
  std::function<void()> replay_;
};

struct DeviceOptions {
  /// The CPU threads that share an operation, the caller's included. 0 is one for each core that the
  /// process may use.
  int threads = 0;
};

/// A CPU or a GPU. This is a shared handle: a copy is the same device, and any threads may use it at once.
///
/// Operations run in the order issued. On a CPU each has finished when it returns; on a GPU it is queued on
/// stream(). Each works on a batch, with a row for each token. Their arguments lie on this device, and they
/// accumulate in float32 and allocate nothing. On a CPU a row's result depends neither on the other rows nor
/// on the number of threads.
///
/// A wrong shape, type or device is invalid_argument. So is an index out of range, which a GPU reports at
/// the next synchronize(), having touched nothing through it.
class ComputeDevice {
 public:
  /// `name` is "cpu", "cuda", "cuda:N", or "auto" for the first GPU if one can be used and else the CPU.
  /// A GPU that was asked for and cannot be used is `unavailable`.
  explicit ComputeDevice(std::string_view name = "auto", const DeviceOptions& options = {});
  explicit ComputeDevice(Device device, const DeviceOptions& options = {});
  // There is no moved-from state: moving a handle copies it.
  ComputeDevice(const ComputeDevice&) = default;
  ComputeDevice& operator=(const ComputeDevice&) = default;
  ~ComputeDevice() = default;

  Device device() const noexcept;
  /// Such as "cpu (AVX3, 2 threads)" or "cuda:0 (NVIDIA H100)".
  std::string description() const;
  /// A GPU's own stream, for ordering collectives and other kernels with these operations.
  Stream stream() const noexcept;
  /// Waits for the operations so far, and throws what went wrong in them.
  void synchronize();

  /// Zeroed memory, which may outlive this handle.
  Tensor allocate(std::vector<std::int64_t> shape, DataType type = DataType::float32);
  /// Between buffers of one type and count, each on this device or on the CPU. When it returns, a source on
  /// the CPU may be reused, and a destination on the CPU holds the data.
  void copy(ConstBuffer from, Buffer to);
  /// Zeroed weights of float32, float16 or bfloat16.
  Weights make_weights(std::size_t outputs, std::size_t inputs, DataType type);
  /// Zeroed weights that stay quantised in memory. `inputs` must be whole blocks.
  Weights make_weights(std::size_t outputs, std::size_t inputs, Quantization format);
  /// Fills whole rows, starting at `first_row`, from row-major elements of the weights' type on the CPU. For
  /// quantised weights those are the bytes of the rows' blocks.
  void write_rows(const Weights& weights, std::size_t first_row, ConstBuffer rows);
  KvCache make_kv_cache(const KvCacheShape& shape);

  /// out = in x transpose(weights). `out` may not overlap `in`. For quantised weights a CPU rounds each run
  /// of 32 columns of `in` to multiples of 1/127 of its largest magnitude.
  void multiply(ConstMatrix in, const Weights& weights, Matrix out, const MultiplyOptions& options = {});
  /// Row r of `out` is row ids[r] of `table`, which is row-major float32, float16 or bfloat16. Ids are int32.
  void embed(ConstBuffer table, ConstBuffer ids, Matrix out);
  /// out = in / sqrt(mean(in^2) + epsilon) * scale, by row. `scale` is float32. `out` may be `in`.
  void rms_norm(ConstMatrix in, ConstBuffer scale, float epsilon, Matrix out);
  /// Rotary positions, in place. A row is a run of heads of 2 x frequencies.count() columns. In each head,
  /// columns i and i + frequencies.count() turn by the float32 product of positions[row] and frequencies[i].
  /// Positions are int32 and frequencies float32. The result is multiplied by `scale`, as YaRN needs.
  void rotate(Matrix heads, ConstBuffer positions, ConstBuffer frequencies, float scale = 1);
  /// Stores each row's keys and values at positions[row] of sequences[row], both int32. Then each row's query
  /// heads attend to that sequence up to and including that position, scaled by 1 / sqrt(head_size).
  void attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values, ConstBuffer sequences,
              ConstBuffer positions, const KvCache& cache, Matrix out);
  /// out = silu(gate) * up. `out` may be either of them.
  void gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out);
  /// The column of each row's largest value, as int32: the first of equals, and the first NaN if any.
  void arg_max(ConstMatrix in, Buffer out);

  /// Keeps the operations that `operations` issues, without running them. A GPU calls it once, now, to make a
  /// CUDA graph; a CPU calls it at each replay. So it must issue the same ones every time, on memory that
  /// outlives the Recording, and neither allocate, synchronize, nor copy between the CPU and a GPU.
  Recording record(std::function<void()> operations);

 private:
  Weights make_weights(const detail::WeightShape& shape);

  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace collectives::compute
