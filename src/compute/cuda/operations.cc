#include "compute/cuda/operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/errors.h"
#include "compute/cuda/packing.h"

extern "C" const unsigned char collectives_compute_kernels[];

namespace collectives::detail {
namespace {

using compute::ConstMatrix;
using compute::Matrix;
using Turn = GpuQueue::Turn;

static_assert(max_head_size == kernels::largest_head);

constexpr std::size_t workspace_bytes = std::size_t{64} << 20;
/// Quantised weights are unpacked into so much of it at a time.
constexpr std::size_t slab_bytes = workspace_bytes / 2;
/// cuBLAS picks its fastest kernels only for well aligned matrices.
constexpr std::size_t workspace_alignment = 256;
/// A row of so many inputs and outputs, in two parts, fits in the workspace.
constexpr std::size_t most_columns = std::size_t{1} << 22;
/// Kernels count in int, and step a little past the end.
constexpr std::size_t most_elements = std::size_t{1} << 30;
/// The limit of blocks.y and blocks.z.
constexpr std::size_t most_blocks = 65535;
/// Attention deals the positions into shares until it has this many warps: on an H100, 2048 took up to 1.35
/// times as long for a prompt.
constexpr std::size_t enough_warps = 8192;

std::size_t pieces_of(std::size_t count, std::size_t piece) { return (count + piece - 1) / piece; }
std::size_t padded(std::size_t count, std::size_t unit) { return pieces_of(count, unit) * unit; }

int limited(std::size_t count, const char* what, std::size_t limit = most_elements) {
  if (count > limit) throw_invalid("a GPU takes at most {} {}, not {}", limit, what, count);
  return static_cast<int>(count);
}
int rows_in(ConstMatrix matrix) { return limited(matrix.rows(), "rows"); }
int columns_in(ConstMatrix matrix) { return limited(matrix.columns(), "columns"); }

kernels::Input input(ConstMatrix matrix) { return {matrix.data(), matrix.stride()}; }
kernels::Output output(Matrix matrix) { return {matrix.data(), matrix.stride()}; }

kernels::Format format_of(DataType type) {
  if (type == DataType::float32) return kernels::Format::float32;
  return type == DataType::float16 ? kernels::Format::float16 : kernels::Format::bfloat16;
}

Launch by_rows(const Turn& turn, ConstMatrix rows, unsigned threads = kernels::block_threads) {
  return {turn.stream(), dim3(rows_in(rows)), threads};
}

/// A thread for each element, or for several once there are blocks enough to fill a GPU.
Launch by_elements(const Turn& turn, std::size_t rows, std::size_t columns) {
  constexpr std::size_t enough_blocks = 4096;
  const std::size_t across =
      std::clamp<std::size_t>(pieces_of(columns, kernels::block_threads), 1, pieces_of(enough_blocks, rows));
  return {turn.stream(), dim3(limited(rows, "rows"), across), kernels::block_threads};
}

/// Hands out consecutive, aligned runs of the workspace.
class Carver {
 public:
  explicit Carver(std::byte* workspace) : workspace_(workspace) {}

  template <class T>
  T* take(std::size_t count) {
    std::byte* const start = workspace_ + used_;
    used_ += padded(count * sizeof(T), workspace_alignment);
    return count == 0 ? nullptr : reinterpret_cast<T*>(start);
  }
  std::size_t bytes_left() const { return workspace_bytes - used_; }

 private:
  std::byte* workspace_;
  std::size_t used_ = 0;
};

kernels::Table table_of(const GpuWeights& weights) {
  return {weights.memory.get(), weights.stride_bytes / size_of(weights.type), format_of(weights.type)};
}

kernels::PackedTable packed_rows(const GpuWeights& weights, compute::Quantization format, std::size_t first) {
  kernels::PackedTable table = packed_layout(format, weights.inputs);
  table.data = weights.memory.get() + first * table.stride;
  return table;
}

/// Two passes over quantised weights move fewer bytes than unpacking them does.
bool suits_own_product(ConstMatrix in, const GpuWeights& weights) {
  return in.rows() <= (weights.quantization ? 8 : 4) && in.columns() % kernels::input_group == 0 &&
         reinterpret_cast<std::uintptr_t>(in.data()) % 16 == 0 && (in.rows() == 1 || in.stride() % 4 == 0);
}

/// Fewer rows make too few blocks for a long context, and smaller heads would be mostly padding.
bool suits_tensor_cores(ConstMatrix queries, const kernels::Cache& cache) {
  return queries.rows() >= 32 && cache.head_size >= 32 && cache.head_size <= 128 &&
         queries.rows() * (queries.columns() / cache.head_size) <= workspace_bytes;
}

}  // namespace

GpuOperations::GpuOperations(GpuQueue& queue)
    : queue_(queue),
      kernels_{KernelLibrary(queue.gpu().shared_from_this(), collectives_compute_kernels)},
      blas_(queue),
      workspace_(queue.reserve(workspace_bytes)),
      fault_(queue.gpu().own(queue.gpu().cuda().allocate_pinned(sizeof(std::uint64_t)))) {
  *fault().address = 0;
}

std::shared_ptr<GpuWeights> GpuOperations::make_weights(const WeightShape& shape) {
  limited(shape.outputs, "outputs", most_columns);
  limited(shape.inputs, "inputs", most_columns);
  auto weights = std::make_shared<GpuWeights>();
  weights->stride_bytes = shape.quantization
                              ? packed_layout(*shape.quantization, shape.inputs).stride
                              : padded(shape.inputs, kernels::input_group) * size_of(shape.type);
  weights->memory = queue_.allocate(shape.outputs * weights->stride_bytes);
  return weights;
}

std::shared_ptr<GpuCache> GpuOperations::make_kv_cache(const compute::KvCacheShape& shape) {
  auto cache = std::make_shared<GpuCache>();
  kernels::Cache& layout = cache->layout;
  layout = {.data = nullptr,
            .format = format_of(shape.type),
            .sequences = limited(shape.sequences, "sequences"),
            .capacity = limited(shape.capacity, "positions"),
            .kv_heads = limited(shape.kv_heads, "heads", most_blocks),
            .head_size = static_cast<int>(shape.head_size),
            .tiles = static_cast<int>(pieces_of(shape.capacity, warp_size)),
            .chunks = static_cast<int>(pieces_of(shape.head_size * size_of(shape.type), sizeof(uint4)))};
  const std::size_t per_sequence =
      2 * sizeof(uint4) * warp_size * shape.kv_heads * layout.tiles * layout.chunks;
  limited(shape.sequences, "sequences of that size", std::numeric_limits<std::size_t>::max() / per_sequence);
  cache->memory = queue_.allocate(shape.sequences * per_sequence);
  layout.data = cache->memory.get();
  return cache;
}

void GpuOperations::multiply(ConstMatrix in, const GpuWeights& weights, Matrix out,
                             const compute::MultiplyOptions& options) {
  const auto* const bias =
      options.bias.count() == 0 ? nullptr : static_cast<const float*>(options.bias.data());
  if (suits_own_product(in, weights)) {
    multiply_few(in, weights, bias, options.accumulate, out);
  } else {
    multiply_many(in, weights, bias, options.accumulate, out);
  }
}

void GpuOperations::multiply_few(ConstMatrix in, const GpuWeights& weights, const float* bias,
                                 bool accumulate, Matrix out) {
  const dim3 blocks(pieces_of(out.columns(), kernels::product_warps * kernels::outputs_per_warp));
  const Turn turn(queue_);
  const auto in_passes = [&](const auto& table, const auto& one, const auto& two, const auto& four) {
    for (std::size_t first = 0; first < in.rows(); first += 4) {
      const ConstMatrix rows = in.row_range(first, std::min<std::size_t>(4, in.rows() - first));
      const auto& kernel = rows.rows() == 1 ? one : rows.rows() == 2 ? two : four;
      kernel({turn.stream(), blocks, kernels::product_warps * warp_size}, input(rows), table, bias,
             output(out.row_range(first, rows.rows())),
             {rows_in(rows), columns_in(in), columns_in(out), accumulate});
    }
  };
  if (weights.quantization) {
    in_passes(packed_rows(weights, *weights.quantization, 0), kernels_.multiply_packed_1,
              kernels_.multiply_packed_2, kernels_.multiply_packed_4);
  } else {
    in_passes(table_of(weights), kernels_.multiply_1, kernels_.multiply_2, kernels_.multiply_4);
  }
}

// The two parts of the rows are stacked into one product, which reads the weights once. Quantised weights
// become float16, a slab of outputs at a time. That keeps 11 bits, so one part is as much as they can use.
void GpuOperations::multiply_many(ConstMatrix in, const GpuWeights& weights, const float* bias,
                                  bool accumulate, Matrix out) {
  const std::optional<compute::Quantization> packed = weights.quantization;
  const std::size_t slab =
      packed ? std::min(out.columns(), std::bit_floor(slab_bytes / (sizeof(std::uint16_t) * in.columns())))
             : out.columns();
  Carver workspace(workspace_.get());
  const kernels::Rows<std::uint16_t> unpacked{workspace.take<std::uint16_t>(packed ? slab * in.columns() : 0),
                                              in.columns()};
  auto* const column_scales = workspace.take<float>(packed ? slab : 0);
  const kernels::Table table =
      packed ? kernels::Table{unpacked.data, unpacked.stride, kernels::Format::float16} : table_of(weights);

  const bool splits = table.format != kernels::Format::float32;
  const int part_count = splits && !packed ? 2 : 1;
  const std::size_t part_stride = splits ? table.stride : 0;
  const std::size_t product_stride = padded(slab, kernels::input_group);
  const std::size_t row_bytes =
      part_count * (part_stride * sizeof(std::uint16_t) + product_stride * sizeof(float)) + sizeof(float);
  const std::size_t fitting = (workspace.bytes_left() - 3 * workspace_alignment) / row_bytes;
  const std::size_t step = pieces_of(in.rows(), pieces_of(in.rows(), fitting));
  const kernels::Rows<std::uint16_t> parts{workspace.take<std::uint16_t>(step * part_count * part_stride),
                                           part_stride};
  const kernels::Output products{workspace.take<float>(step * part_count * product_stride), product_stride};
  auto* const scales = workspace.take<float>(splits ? step : 0);

  const Turn turn(queue_);
  for (std::size_t first = 0; first < in.rows(); first += step) {
    const ConstMatrix rows = in.row_range(first, std::min(step, in.rows() - first));
    kernels::Table left{rows.data(), rows.stride(), table.format};
    if (splits) {
      kernels_.split_rows(by_rows(turn, rows), input(rows), columns_in(rows), table.format, part_count, parts,
                          scales);
      left = {parts.data, parts.stride, table.format};
    }
    for (std::size_t column = 0; column < out.columns(); column += slab) {
      const Matrix to =
          out.row_range(first, rows.rows()).column_range(column, std::min(slab, out.columns() - column));
      if (packed) {
        kernels_.unpack_rows(by_elements(turn, to.columns(), in.columns() / kernels::input_group),
                             packed_rows(weights, *packed, column), columns_in(in), unpacked, column_scales);
      }
      blas_.multiply(turn, left, table, products, part_count * rows_in(rows),
                     splits ? static_cast<int>(part_stride) : columns_in(rows), columns_in(to));
      kernels_.join_products(by_elements(turn, to.rows(), to.columns()), {products.data, products.stride},
                             part_count, scales, column_scales, bias == nullptr ? nullptr : bias + column,
                             accumulate, output(to), columns_in(to));
    }
  }
}

void GpuOperations::embed(ConstBuffer table, const std::int32_t* ids, Matrix out) {
  const int table_rows = limited(table.count() / out.columns(), "rows in a table");
  const Turn turn(queue_);
  kernels_.embed(by_elements(turn, out.rows(), out.columns()),
                 {table.data(), out.columns(), format_of(table.type())}, table_rows, ids, output(out),
                 columns_in(out), fault());
}

void GpuOperations::rms_norm(ConstMatrix in, const float* scale, float epsilon, Matrix out) {
  const Turn turn(queue_);
  kernels_.rms_norm(by_rows(turn, in), input(in), scale, epsilon, output(out), columns_in(in));
}

void GpuOperations::rotate(Matrix heads, const std::int32_t* positions, const float* frequencies,
                           std::size_t head_size, float scale) {
  const Turn turn(queue_);
  kernels_.rotate(by_elements(turn, heads.rows(), heads.columns() / 2), output(heads), columns_in(heads) / 2,
                  positions, frequencies, static_cast<int>(head_size / 2), scale);
}

void GpuOperations::attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values,
                           const std::int32_t* sequences, const std::int32_t* positions,
                           const GpuCache& cache, Matrix out) {
  const kernels::Cache& layout = cache.layout;
  const std::size_t heads = limited(queries.columns() / layout.head_size, "heads", most_blocks);
  const std::size_t group = heads / layout.kv_heads;
  const std::size_t bundles = pieces_of(group, kernels::bundle_heads);
  const std::size_t warps = limited(queries.rows() * bundles, "rows of such heads");
  Carver workspace(workspace_.get());
  auto* const pending =
      workspace.take<std::uint8_t>(suits_tensor_cores(queries, layout) ? queries.rows() * heads : 0);
  const std::size_t share_bytes = queries.rows() * heads * (layout.head_size + 2) * sizeof(float);
  const std::size_t shares = std::clamp<std::size_t>(
      std::min({enough_warps / (warps * layout.kv_heads), static_cast<std::size_t>(layout.tiles),
                workspace.bytes_left() / share_bytes}),
      1, kernels::most_shares);
  const kernels::AttentionShape shape{.rows = rows_in(queries),
                                      .group = static_cast<int>(group),
                                      .bundles = static_cast<int>(bundles),
                                      .shares = static_cast<int>(shares),
                                      .scale = 1 / std::sqrt(static_cast<float>(layout.head_size))};
  const auto& kernel = layout.head_size <= 64    ? kernels_.attend_64
                       : layout.head_size <= 128 ? kernels_.attend_128
                       : layout.head_size <= 256 ? kernels_.attend_256
                                                 : kernels_.attend_512;
  auto* const partials = workspace.take<float>(shares > 1 ? shares * share_bytes / sizeof(float) : 0);

  const Turn turn(queue_);
  kernels_.store_keys_and_values(by_elements(turn, keys.rows(), keys.columns()), input(keys), input(values),
                                 sequences, positions, layout, fault());
  if (pending != nullptr) attend_prompt(turn, queries, sequences, positions, layout, shape, pending, out);
  const dim3 blocks(pieces_of(warps, kernels::attention_warps), layout.kv_heads, shares);
  kernel({turn.stream(), blocks, kernels::attention_warps * warp_size}, input(queries), sequences, positions,
         layout, shape, pending, partials, output(out));
  if (shares == 1) return;
  kernels_.merge_shares({turn.stream(), dim3(shape.rows, heads), kernels::most_shares}, partials,
                        shape.shares, sequences, positions, layout, pending, output(out));
}

void GpuOperations::attend_prompt(const Turn& turn, ConstMatrix queries, const std::int32_t* sequences,
                                  const std::int32_t* positions, const kernels::Cache& cache,
                                  const kernels::AttentionShape& shape, std::uint8_t* pending, Matrix out) {
  const bool narrow = cache.head_size <= 64;
  const auto& kernel =
      cache.format == kernels::Format::float16
          ? (narrow ? kernels_.attend_float16_prompt_64 : kernels_.attend_float16_prompt_128)
          : (narrow ? kernels_.attend_float32_prompt_64 : kernels_.attend_float32_prompt_128);
  const dim3 blocks(pieces_of(queries.rows() * shape.group, kernels::prompt_queries) * cache.kv_heads);
  kernel({turn.stream(), blocks, kernels::prompt_warps * warp_size}, input(queries), sequences, positions,
         cache, shape, pending, output(out));
}

void GpuOperations::gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) {
  const Turn turn(queue_);
  kernels_.gated_activation(by_elements(turn, out.rows(), out.columns()), input(gate), input(up), output(out),
                            columns_in(out));
}

void GpuOperations::arg_max(ConstMatrix in, std::int32_t* out) {
  const Turn turn(queue_);
  kernels_.arg_max(by_rows(turn, in, kernels::arg_max_threads), input(in), columns_in(in), out);
}

void GpuOperations::report_fault() {
  const std::uint64_t word = std::atomic_ref(*fault().address).exchange(0);
  if (word == 0) return;
  const auto kind = static_cast<kernels::IndexKind>(word >> 62);
  const auto limit = static_cast<int>(word >> 32 & kernels::largest_reported_limit);
  const auto index = static_cast<std::int32_t>(word);
  if (kind == kernels::IndexKind::id) {
    throw_invalid("embed: id {} is out of range: the table has {} rows", index, limit);
  }
  const char* const name = kind == kernels::IndexKind::sequence ? "sequence" : "position";
  throw_invalid("attend: {0} {1} is out of range: the cache has {2} {0}s", name, index, limit);
}

}  // namespace collectives::detail
