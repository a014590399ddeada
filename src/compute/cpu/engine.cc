// The CPU engine: it checks indices, and splits each operation among the threads.
#include "compute/engine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/errors.h"
#include "base/pages.h"
#include "compute/cpu/kernels.h"
#include "compute/cpu/quantized_panels.h"
#include "compute/cpu/thread_pool.h"

namespace collectives::detail {
namespace {

/// Work on fewer elements than this takes about as long as handing it to another thread.
constexpr std::size_t least_shared_elements = 8192;

std::size_t grain_for(std::size_t elements_each) { return least_shared_elements / elements_each + 1; }

template <class Matrix>
auto* row_of(const Matrix& matrix, std::size_t row) {
  return matrix.data() + row * matrix.stride();
}

void check_indices(std::string_view what, const std::int32_t* indices, std::size_t count, std::size_t limit) {
  for (std::size_t row = 0; row < count; ++row) {
    if (indices[row] < 0 || static_cast<std::size_t>(indices[row]) >= limit) {
      throw_invalid("{}[{}] is {}, but must be from 0 to {}", what, row, indices[row], limit - 1);
    }
  }
}

/// Writes rows `first` to `last`, which lie in one panel, from `from`.
template <std::size_t Size>
void pack_rows(const PackedWeights& weights, std::size_t first, std::size_t last, const std::byte* from) {
  constexpr std::size_t inputs_at_once = 128;  // so that what is written stays in the L1 cache
  const std::size_t inputs = weights.inputs;
  auto* const panel =
      static_cast<std::byte*>(weights.memory.get()) + first / panel_width * inputs * panel_width * Size;
  for (std::size_t start = 0; start < inputs; start += inputs_at_once) {
    const std::size_t end = std::min(start + inputs_at_once, inputs);
    for (std::size_t row = first; row < last; ++row) {
      std::byte* const to = panel + weights.slot(row % panel_width) * Size;
      const std::byte* const source = from + (row - first) * inputs * Size;
      for (std::size_t at = start; at < end; ++at)
        std::memcpy(to + at * panel_width * Size, source + at * Size, Size);
    }
  }
}

template <class Stored>
void widen(const void* table, std::size_t first, std::size_t count, float* out) {
  const Stored* const from = static_cast<const Stored*>(table) + first;
  std::transform(from, from + count, out, [](Stored value) { return static_cast<float>(value); });
}

class CpuEngine final : public Engine {
 public:
  explicit CpuEngine(std::size_t threads) : pool_(threads) {}

  Device device() const noexcept override { return Device::cpu(); }
  std::string description() const override {
    return fmt::format("cpu ({}, {} thread{})", kernels_.target, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }
  Stream stream() const noexcept override { return {}; }
  void synchronize() override {}

  std::shared_ptr<void> allocate(std::size_t bytes) override { return allocate_zeroed(bytes); }

  void copy(ConstBuffer from, Buffer to) override {
    constexpr std::size_t piece_bytes = std::size_t{4} << 20;
    pool_.for_each(from.size_bytes(), piece_bytes, [&](std::size_t first, std::size_t last) {
      std::memcpy(static_cast<std::byte*>(to.data()) + first,
                  static_cast<const std::byte*>(from.data()) + first, last - first);
    });
  }

  std::shared_ptr<WeightStore> make_weights(const WeightShape& shape) override {
    auto weights = std::make_shared<PackedWeights>();
    const std::size_t panel_bytes =
        shape.quantization ? quantized_panel_bytes(shape) : panel_width * shape.row_bytes();
    weights->memory = arena_.allocate(panels_for(shape.outputs) * panel_bytes);
    if (shape.quantization) weights->activations = activations_for(shape.inputs);
    return weights;
  }

  void write_rows(WeightStore& store, std::size_t first_row, ConstBuffer rows) override {
    const auto& weights = static_cast<const PackedWeights&>(store);
    const auto pack = weights.quantization         ? pack_quantized_rows
                      : size_of(weights.type) == 2 ? pack_rows<2>
                                                   : pack_rows<4>;
    const std::size_t last_row = first_row + rows.size_bytes() / weights.row_bytes();
    const std::size_t first_panel = first_row / panel_width;
    pool_.for_each(panels_for(last_row) - first_panel, 1, [&](std::size_t index, std::size_t /*last*/) {
      const std::size_t first = std::max(first_row, (first_panel + index) * panel_width);
      const std::size_t last = std::min(last_row, (first_panel + index + 1) * panel_width);
      pack(weights, first, last,
           static_cast<const std::byte*>(rows.data()) + (first - first_row) * weights.row_bytes());
    });
  }

  std::shared_ptr<CacheStore> make_kv_cache(const compute::KvCacheShape& shape) override {
    auto cache = std::make_shared<PanelCache>();
    cache->shape = shape;
    cache->memory =
        allocate_sparse(shape.sequences * shape.kv_heads * cache->head_elements() * size_of(shape.type));
    return cache;
  }

  /// A thread keeps a block of rows in its L2 cache while it goes through the panels.
  void multiply(ConstMatrix in, const WeightStore& store, Matrix out,
                const compute::MultiplyOptions& options) override {
    const auto& weights = static_cast<const PackedWeights&>(store);
    if (!weights.quantization) return for_each_block(in, weights, out, options, kernels_.multiply);

    const std::lock_guard lock(weights.activations->in_use);
    auto* const rounded = static_cast<ActivationGroup*>(weights.activations->groups.get());
    for (std::size_t row = 0; row < in.rows(); row += block_rows) {
      const std::size_t rows = std::min(block_rows, in.rows() - row);
      const ConstMatrix part = in.row_range(row, rows);
      pool_.for_each(in.columns() / group_weights, grain_for(rows * group_weights),
                     [&](std::size_t first, std::size_t last) {
                       kernels_.round_activations(
                           part.column_range(first * group_weights, (last - first) * group_weights),
                           block_format(*weights.quantization), rounded + first * rows);
                     });
      for_each_block(part, weights, out.row_range(row, rows), options,
                     [&](const ProductBlock& block) { kernels_.multiply_quantized(block, rounded); });
    }
  }

  void embed(ConstBuffer table, const std::int32_t* ids, Matrix out) override {
    check_indices("embed: ids", ids, out.rows(), table.count() / out.columns());
    const auto convert = table.type() == DataType::bfloat16  ? widen<BFloat16>
                         : table.type() == DataType::float16 ? widen<Float16>
                                                             : widen<float>;
    for_each_row(out, [&](std::size_t row) {
      convert(table.data(), static_cast<std::size_t>(ids[row]) * out.columns(), out.columns(),
              row_of(out, row));
    });
  }

  void rms_norm(ConstMatrix in, const float* scale, float epsilon, Matrix out) override {
    for_each_row(in, [&](std::size_t row) {
      kernels_.rms_norm(row_of(in, row), scale, epsilon, in.columns(), row_of(out, row));
    });
  }

  /// The angles are libm's work, because they reach millions of radians.
  void rotate(Matrix heads, const std::int32_t* positions, const float* frequencies, std::size_t head_size,
              float scale) override {
    const std::size_t pairs = head_size / 2;
    for_each_row(heads, [&](std::size_t row) {
      std::array<float, 64> cosines;
      std::array<float, 64> sines;
      for (std::size_t first = 0; first < pairs; first += sines.size()) {
        const std::size_t count = std::min(sines.size(), pairs - first);
        for (std::size_t at = 0; at < count; ++at) {
          ::sincosf(static_cast<float>(positions[row]) * frequencies[first + at], &sines[at], &cosines[at]);
          sines[at] *= scale;
          cosines[at] *= scale;
        }
        for (std::size_t column = first; column < heads.columns(); column += head_size) {
          float* const x = row_of(heads, row) + column;
          kernels_.turn(cosines.data(), sines.data(), count, x, x + pairs);
        }
      }
    });
  }

  void attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values, const std::int32_t* sequences,
              const std::int32_t* positions, CacheStore& store, Matrix out) override {
    const auto& cache = static_cast<const PanelCache&>(store);
    const std::size_t rows = queries.rows();
    check_indices("attend: sequences", sequences, rows, cache.shape.sequences);
    check_indices("attend: positions", positions, rows, cache.shape.capacity);
    remember(keys, values, sequences, positions, cache);

    // The rows of a prompt share a pass over the cache. Eight fill whole tiles, however the heads are
    // grouped.
    const std::size_t grain = rows >= 16 ? 8 : 1;
    const std::size_t width = queries.columns() / cache.shape.kv_heads;
    pool_.for_each(cache.shape.kv_heads * rows, grain, [&](std::size_t first, std::size_t last) {
      while (first < last) {
        const std::size_t head = first / rows;
        const std::size_t row = first % rows;
        const std::size_t most = std::min(last - first, rows - row);
        std::size_t count = 1;
        while (count < most && sequences[row + count] == sequences[row]) ++count;
        kernels_.attend({queries.row_range(row, count).column_range(head * width, width), cache,
                         static_cast<std::size_t>(sequences[row]), head, positions + row,
                         out.row_range(row, count).column_range(head * width, width)});
        first += count;
      }
    });
  }

  void gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) override {
    for_each_row(gate, [&](std::size_t row) {
      kernels_.gated_activation(row_of(gate, row), row_of(up, row), gate.columns(), row_of(out, row));
    });
  }

  void arg_max(ConstMatrix in, std::int32_t* out) override {
    for_each_row(in, [&](std::size_t row) {
      out[row] = static_cast<std::int32_t>(kernels_.arg_max(row_of(in, row), in.columns()));
    });
  }

  std::function<void()> record(std::function<void()> operations) override { return operations; }

 private:
  template <class Body>
  void for_each_row(const ConstMatrix& matrix, const Body& body) {
    pool_.for_each(matrix.rows(), grain_for(matrix.columns()), [&](std::size_t first, std::size_t last) {
      for (std::size_t row = first; row < last; ++row) body(row);
    });
  }

  template <class Kernel>
  void for_each_block(const ConstMatrix& in, const PackedWeights& weights, const Matrix& out,
                      const compute::MultiplyOptions& options, const Kernel& kernel) {
    const auto* bias = options.bias.count() > 0 ? static_cast<const float*>(options.bias.data()) : nullptr;
    const std::size_t panels = panels_for(weights.outputs);
    const std::size_t blocks = (in.rows() + block_rows - 1) / block_rows;
    const std::size_t grain = std::max(block_panels, grain_for(in.rows() * weights.inputs * panel_width / 8));
    pool_.for_each(blocks * panels, grain, [&](std::size_t first, std::size_t last) {
      while (first < last) {
        const std::size_t row = first / panels * block_rows;
        const std::size_t rows = std::min(block_rows, in.rows() - row);
        const std::size_t panel = first % panels;
        const std::size_t count = std::min({block_panels, last - first, panels - panel});
        kernel({in.row_range(row, rows), weights, panel, count, bias, options.accumulate,
                out.row_range(row, rows)});
        first += count;
      }
    });
  }

  std::shared_ptr<ActivationStore> activations_for(std::size_t inputs) {
    const std::lock_guard lock(activations_mutex_);
    if (!activations_ || activations_->inputs < inputs)
      activations_ = std::make_shared<ActivationStore>(inputs);
    return activations_;
  }

  /// Split by head, because rows may name the same position.
  void remember(const ConstMatrix& keys, const ConstMatrix& values, const std::int32_t* sequences,
                const std::int32_t* positions, const PanelCache& cache) {
    const std::size_t size = cache.shape.head_size;
    pool_.for_each(cache.shape.kv_heads, grain_for(keys.rows() * size),
                   [&](std::size_t first, std::size_t last) {
                     for (std::size_t head = first; head < last; ++head) {
                       for (std::size_t row = 0; row < keys.rows(); ++row) {
                         kernels_.remember(cache, {.key = row_of(keys, row) + head * size,
                                                   .value = row_of(values, row) + head * size,
                                                   .sequence = static_cast<std::size_t>(sequences[row]),
                                                   .head = head,
                                                   .position = static_cast<std::size_t>(positions[row])});
                       }
                     }
                   });
  }

  ThreadPool pool_;
  const CpuKernels kernels_ = choose_cpu_kernels();
  HugePageArena arena_;
  std::mutex activations_mutex_;
  std::shared_ptr<ActivationStore> activations_;
};

}  // namespace

std::shared_ptr<Engine> make_cpu_engine(int threads) {
  return std::make_shared<CpuEngine>(static_cast<std::size_t>(threads));
}

}  // namespace collectives::detail
