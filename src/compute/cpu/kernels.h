// The CPU's data layouts, and the vector kernels that work on them. A kernel does a part of an operation on
// the calling thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "compute/engine.h"

namespace collectives::detail {

/// The right side of a product is kept in panels of this many columns: for each step of the sum, the panel's
/// elements lie together. It is the same for every SIMD target.
inline constexpr std::size_t panel_width = 32;

constexpr std::size_t panels_for(std::size_t columns) { return (columns + panel_width - 1) / panel_width; }

struct ActivationGroup;
struct ActivationStore;

/// [panel of outputs][input][slot], padded with zeros. quantized_panels.h describes a quantised panel.
struct PackedWeights : WeightStore {
  /// bfloat16 puts columns i and i + 16 in one word, so that a shift and a mask widen them.
  std::size_t slot(std::size_t column) const {
    constexpr std::size_t half = panel_width / 2;
    return type == DataType::bfloat16 ? column % half * 2 + column / half : column;
  }

  std::shared_ptr<void> memory;
  /// For quantised weights.
  std::shared_ptr<ActivationStore> activations;
};

/// For each sequence and head, keys as [panel of positions][dimension][position], then values as
/// [panel of dimensions][position][dimension]. Both fill from the front, and both are the right side of a
/// product as they lie.
struct PanelCache : CacheStore {
  std::size_t value_panel_elements() const { return shape.capacity * panel_width; }
  std::size_t key_elements() const { return panels_for(shape.capacity) * panel_width * shape.head_size; }
  std::size_t head_elements() const {
    return key_elements() + panels_for(shape.head_size) * value_panel_elements();
  }
  template <class Stored>
  Stored* keys(std::size_t sequence, std::size_t head) const {
    return static_cast<Stored*>(memory.get()) + (sequence * shape.kv_heads + head) * head_elements();
  }
  template <class Stored>
  Stored* values(std::size_t sequence, std::size_t head) const {
    return keys<Stored>(sequence, head) + key_elements();
  }

  std::shared_ptr<void> memory;
};

/// The most rows, and the most panels, that one call of the multiply kernel takes.
inline constexpr std::size_t block_rows = 96;
inline constexpr std::size_t block_panels = 2;

struct ProductBlock {
  std::size_t first_column() const { return first_panel * panel_width; }
  std::size_t columns() const { return std::min(panels * panel_width, weights.outputs - first_column()); }

  compute::ConstMatrix in;
  const PackedWeights& weights;
  std::size_t first_panel;
  std::size_t panels;
  const float* bias;  // null for none
  bool accumulate;
  compute::Matrix out;
};

/// Rows of one sequence, whose keys and values are stored, and the query heads of one of the cache's heads.
struct AttentionBlock {
  compute::ConstMatrix queries;
  const PanelCache& cache;
  std::size_t sequence;
  std::size_t head;
  const std::int32_t* positions;
  compute::Matrix out;
};

/// One head's key and value, and where they go.
struct CacheEntry {
  const float* key;
  const float* value;
  std::size_t sequence;
  std::size_t head;
  std::size_t position;
};

struct CpuKernels {
  const char* target;
  void (*multiply)(const ProductBlock& block);
  /// Writes `out` as [group][row].
  void (*round_activations)(compute::ConstMatrix in, const BlockFormat& format, ActivationGroup* out);
  /// It reads `activations` in place of the block's `in`.
  void (*multiply_quantized)(const ProductBlock& block, const ActivationGroup* activations);
  void (*remember)(const PanelCache& cache, const CacheEntry& entry);
  void (*attend)(const AttentionBlock& block);
  void (*rms_norm)(const float* in, const float* scale, float epsilon, std::size_t count, float* out);
  /// Turns `count` pairs (x[i], y[i]).
  void (*turn)(const float* cosines, const float* sines, std::size_t count, float* x, float* y);
  void (*gated_activation)(const float* gate, const float* up, std::size_t count, float* out);
  std::size_t (*arg_max)(const float* in, std::size_t count);
};

/// Whether quantised products use VNNI or Arm's dot products. Tests take `never` for the other CPUs' code.
enum class DotInstructions : std::uint8_t { where_present, never };

/// The kernels of the best target that this CPU runs.
CpuKernels choose_cpu_kernels(DotInstructions dots = DotInstructions::where_present);

}  // namespace collectives::detail
