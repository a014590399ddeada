#include <vector>

#include "base/errors.h"
#include "compute/cuda/operations.h"
#include "compute/cuda/packing.h"
#include "compute/cuda/uploader.h"

namespace collectives::detail {
namespace {

/// Rows as the GPU keeps them.
std::vector<std::byte> laid_out(const GpuWeights& weights, Bytes rows) {
  const std::size_t count = rows.size() / weights.row_bytes();
  std::vector<std::byte> result(count * weights.stride_bytes);
  for (std::size_t row = 0; row < count; ++row) {
    const Bytes from = slice(rows, row * weights.row_bytes(), weights.row_bytes());
    std::byte* const to = &result[row * weights.stride_bytes];
    if (weights.quantization) {
      pack_row(*weights.quantization, weights.inputs, reinterpret_cast<const std::uint8_t*>(from.data()),
               reinterpret_cast<std::uint8_t*>(to));
    } else {
      copy_bytes(to, from);
    }
  }
  return result;
}

class CudaEngine final : public Engine, public std::enable_shared_from_this<CudaEngine> {
 public:
  /// Needs a Gpu::Scope.
  explicit CudaEngine(const std::shared_ptr<const Gpu>& gpu)
      : gpu_(*gpu), queue_(std::make_shared<GpuQueue>(gpu)), uploader_(*queue_), operations_(*queue_) {}
  CudaEngine(const CudaEngine&) = delete;
  CudaEngine& operator=(const CudaEngine&) = delete;
  ~CudaEngine() override {
    try {
      queue_->wait();
    } catch (const Error&) {
      // The GPU has failed or the process is exiting, so nothing is running.
    }
  }

  Device device() const noexcept override { return Device::cuda(gpu_.index()); }
  std::string description() const override { return fmt::format("cuda:{} ({})", gpu_.index(), gpu_.name()); }
  Stream stream() const noexcept override { return queue_->stream(); }
  void synchronize() override {
    queue_->forbid_recording("synchronize");
    queue_->wait();
    operations_.report_fault();
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return queue_->allocate(bytes); }

  void copy(ConstBuffer from, Buffer to) override {
    const bool from_host = from.device() == Device::cpu();
    const bool to_host = to.device() == Device::cpu();
    if (from_host || to_host) queue_->forbid_recording("copy to or from the CPU");
    if (from_host && to_host) return copy_bytes(bytes_of(to).data(), bytes_of(from));
    if (from_host) return uploader_.upload(bytes_of(from), to.data());
    // A copy to pageable memory waits for the stream, which must not happen in a turn.
    if (to_host) queue_->wait();
    {
      const GpuQueue::Turn turn(*queue_);
      gpu_.cuda().copy(to.data(), from.data(), from.size_bytes(), turn.stream());
    }
    if (to_host) synchronize();
  }

  std::shared_ptr<WeightStore> make_weights(const WeightShape& shape) override {
    return operations_.make_weights(shape);
  }

  void write_rows(WeightStore& store, std::size_t first_row, ConstBuffer rows) override {
    queue_->forbid_recording("write weights");
    const auto& weights = static_cast<GpuWeights&>(store);
    std::byte* const to = weights.memory.get() + first_row * weights.stride_bytes;
    if (!weights.quantization && weights.row_bytes() == weights.stride_bytes) {
      uploader_.upload(bytes_of(rows), to);
    } else {
      uploader_.upload(laid_out(weights, bytes_of(rows)), to);
    }
    // Another engine, with another stream, may use the weights next.
    queue_->wait();
  }

  std::shared_ptr<CacheStore> make_kv_cache(const compute::KvCacheShape& shape) override {
    return operations_.make_kv_cache(shape);
  }

  void multiply(ConstMatrix in, const WeightStore& weights, Matrix out,
                const compute::MultiplyOptions& options) override {
    operations_.multiply(in, static_cast<const GpuWeights&>(weights), out, options);
  }
  void embed(ConstBuffer table, const std::int32_t* ids, Matrix out) override {
    operations_.embed(table, ids, out);
  }
  void rms_norm(ConstMatrix in, const float* scale, float epsilon, Matrix out) override {
    operations_.rms_norm(in, scale, epsilon, out);
  }
  void rotate(Matrix heads, const std::int32_t* positions, const float* frequencies, std::size_t head_size,
              float scale) override {
    operations_.rotate(heads, positions, frequencies, head_size, scale);
  }
  void attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values, const std::int32_t* sequences,
              const std::int32_t* positions, CacheStore& cache, Matrix out) override {
    operations_.attend(queries, keys, values, sequences, positions, static_cast<GpuCache&>(cache), out);
  }
  void gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) override {
    operations_.gated_activation(gate, up, out);
  }
  void arg_max(ConstMatrix in, std::int32_t* out) override { operations_.arg_max(in, out); }

  std::function<void()> record(std::function<void()> operations) override {
    GpuQueue::Graph graph = queue_->capture(operations);
    return [self = shared_from_this(), graph = std::move(graph), operations = std::move(operations)] {
      // A capture cannot take in the launch of a graph.
      if (self->queue_->is_recording()) return operations();
      const GpuQueue::Turn turn(*self->queue_);
      self->gpu_.check(self->gpu_.calls().cudaGraphLaunch(graph.get(), cuda_stream(turn.stream())),
                       "replay a recording");
    };
  }

 private:
  /// The queue keeps it alive.
  const Gpu& gpu_;
  std::shared_ptr<GpuQueue> queue_;
  Uploader uploader_;
  GpuOperations operations_;
};

}  // namespace

std::shared_ptr<Engine> make_cuda_engine(int index) {
  const auto gpu = std::make_shared<Gpu>(index);
  const Gpu::Scope scope(*gpu);
  try {
    return std::make_shared<CudaEngine>(gpu);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::system) throw;
    throw_error(ErrorCode::unavailable, "cannot use cuda:{}: {}", index, error.what());
  }
}

}  // namespace collectives::detail
