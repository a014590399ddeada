#include "compute/cuda/operations.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/errors.h"

extern "C" const unsigned char collectives_compute_kernels[];

namespace collectives::detail {
namespace {

using compute::ConstMatrix;
using compute::Matrix;
using Turn = GpuQueue::Turn;

static_assert(max_head_size == kernels::largest_head);

constexpr std::size_t workspace_bytes = std::size_t{64} << 20;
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
Launch by_elements(const Turn& turn, ConstMatrix rows, std::size_t columns) {
  constexpr std::size_t enough_blocks = 4096;
  const std::size_t across = std::clamp<std::size_t>(pieces_of(columns, kernels::block_threads), 1,
                                                     pieces_of(enough_blocks, rows.rows()));
  return {turn.stream(), dim3(rows_in(rows), across), kernels::block_threads};
}

bool suits_own_product(ConstMatrix in) {
  return in.rows() <= 4 && in.columns() % kernels::input_group == 0 &&
         reinterpret_cast<std::uintptr_t>(in.data()) % 16 == 0 && (in.rows() == 1 || in.stride() % 4 == 0);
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

std::shared_ptr<GpuWeights> GpuOperations::make_weights(std::size_t outputs, std::size_t inputs,
                                                        DataType type) {
  limited(outputs, "outputs", most_columns);
  limited(inputs, "inputs", most_columns);
  auto weights = std::make_shared<GpuWeights>();
  weights->stride = padded(inputs, kernels::input_group);
  weights->memory = queue_.allocate(outputs * weights->stride * size_of(type));
  return weights;
}

std::shared_ptr<GpuCache> GpuOperations::make_kv_cache(const compute::KvCacheShape& shape) {
  auto cache = std::make_shared<GpuCache>();
  kernels::Cache& layout = cache->layout;
  layout = {.data = nullptr,
            .sequences = limited(shape.sequences, "sequences"),
            .capacity = limited(shape.capacity, "positions"),
            .kv_heads = limited(shape.kv_heads, "heads", most_blocks),
            .head_size = static_cast<int>(shape.head_size),
            .tiles = static_cast<int>(pieces_of(shape.capacity, warp_size)),
            .quads = static_cast<int>(pieces_of(shape.head_size, 4))};
  const std::size_t per_sequence =
      2 * sizeof(float4) * warp_size * shape.kv_heads * layout.tiles * layout.quads;
  limited(shape.sequences, "sequences of that size", std::numeric_limits<std::size_t>::max() / per_sequence);
  cache->memory = queue_.allocate(shape.sequences * per_sequence);
  layout.data = reinterpret_cast<float*>(cache->memory.get());
  return cache;
}

void GpuOperations::multiply(ConstMatrix in, const GpuWeights& weights, Matrix out,
                             const compute::MultiplyOptions& options) {
  const kernels::Table table{weights.memory.get(), weights.stride, format_of(weights.type)};
  const auto* const bias =
      options.bias.count() == 0 ? nullptr : static_cast<const float*>(options.bias.data());
  if (suits_own_product(in)) {
    multiply_few(in, table, bias, options.accumulate, out);
  } else {
    multiply_many(in, table, bias, options.accumulate, out);
  }
}

void GpuOperations::multiply_few(ConstMatrix in, const kernels::Table& weights, const float* bias,
                                 bool accumulate, Matrix out) {
  const auto& kernel = in.rows() == 1   ? kernels_.multiply_1
                       : in.rows() == 2 ? kernels_.multiply_2
                                        : kernels_.multiply_4;
  const dim3 blocks(pieces_of(out.columns(), kernels::product_warps * kernels::outputs_per_warp));
  const Turn turn(queue_);
  kernel({turn.stream(), blocks, kernels::product_warps * warp_size}, input(in), weights, bias, output(out),
         {rows_in(in), columns_in(in), columns_in(out), accumulate});
}

// The two parts of the rows are stacked into one product, which reads the weights once.
void GpuOperations::multiply_many(ConstMatrix in, const kernels::Table& weights, const float* bias,
                                  bool accumulate, Matrix out) {
  // cuBLAS picks its fastest kernels only for well aligned matrices.
  constexpr std::size_t alignment = 256;
  const bool splits = weights.format != kernels::Format::float32;
  const std::size_t product_stride = padded(out.columns(), kernels::input_group);
  const std::size_t parts_bytes = splits ? 2 * weights.stride * sizeof(std::uint16_t) : 0;
  const std::size_t product_bytes = (splits ? 2 : 1) * product_stride * sizeof(float);
  const std::size_t fitting = (workspace_bytes - alignment) / (parts_bytes + product_bytes + sizeof(float));
  const std::size_t step = pieces_of(in.rows(), pieces_of(in.rows(), fitting));

  const kernels::Rows<std::uint16_t> parts{reinterpret_cast<std::uint16_t*>(workspace_.get()),
                                           weights.stride};
  std::byte* const after_parts = workspace_.get() + padded(step * parts_bytes, alignment);
  const kernels::Output products{reinterpret_cast<float*>(after_parts), product_stride};
  float* const scales = splits ? reinterpret_cast<float*>(after_parts + step * product_bytes) : nullptr;

  const Turn turn(queue_);
  for (std::size_t first = 0; first < in.rows(); first += step) {
    const ConstMatrix rows = in.row_range(first, std::min(step, in.rows() - first));
    if (splits) {
      kernels_.split_rows(by_rows(turn, rows), input(rows), columns_in(rows), weights.format, parts, scales);
      blas_.multiply(turn, {parts.data, parts.stride, weights.format}, weights, products, 2 * rows_in(rows),
                     static_cast<int>(parts.stride), columns_in(out));
    } else {
      blas_.multiply(turn, {rows.data(), rows.stride(), weights.format}, weights, products, rows_in(rows),
                     columns_in(rows), columns_in(out));
    }
    kernels_.join_products(by_elements(turn, rows, out.columns()), {products.data, products.stride}, scales,
                           bias, accumulate, output(out.row_range(first, rows.rows())), columns_in(out));
  }
}

void GpuOperations::embed(ConstBuffer table, const std::int32_t* ids, Matrix out) {
  const int table_rows = limited(table.count() / out.columns(), "rows in a table");
  const Turn turn(queue_);
  kernels_.embed(by_elements(turn, out, out.columns()),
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
  kernels_.rotate(by_elements(turn, heads, heads.columns() / 2), output(heads), columns_in(heads) / 2,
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
  const std::size_t share_bytes = queries.rows() * heads * (layout.head_size + 2) * sizeof(float);
  const std::size_t shares = std::clamp<std::size_t>(
      std::min({enough_warps / (warps * layout.kv_heads), static_cast<std::size_t>(layout.tiles),
                workspace_bytes / share_bytes}),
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
  auto* const partials = reinterpret_cast<float*>(workspace_.get());

  const Turn turn(queue_);
  kernels_.store_keys_and_values(by_elements(turn, keys, keys.columns()), input(keys), input(values),
                                 sequences, positions, layout, fault());
  const dim3 blocks(pieces_of(warps, kernels::attention_warps), layout.kv_heads, shares);
  kernel({turn.stream(), blocks, kernels::attention_warps * warp_size}, input(queries), sequences, positions,
         layout, shape, partials, output(out));
  if (shares == 1) return;
  kernels_.merge_shares({turn.stream(), dim3(shape.rows, heads), kernels::most_shares}, partials,
                        shape.shares, sequences, positions, layout, output(out));
}

void GpuOperations::gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) {
  const Turn turn(queue_);
  kernels_.gated_activation(by_elements(turn, out, out.columns()), input(gate), input(up), output(out),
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
