// The kernels of the CUDA engine, and the geometry that each must be launched with.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernel.h"

namespace collectives::detail::kernels {

template <class T>
struct Rows {
  T* data;
  std::size_t stride;
};
using Input = Rows<const float>;
using Output = Rows<float>;

enum class Format : int { float32, float16, bfloat16 };

/// Rows of any Format.
struct Table {
  const void* data;
  std::size_t stride;
  Format format;
};

/// Rows of quantised weights, `stride` bytes apart, which is a multiple of 4. A row has these runs:
/// - From its start, the low 4 bits of each code, and at `high_at` the other `high_bits`. In both, byte i of
///   a 32-bit word has bits of code i of each of some consecutive quads of codes, the first lowest.
/// - At `scales_at`, each block's float16 scale, followed by its minimum if `zero` is 0.
/// - At `factors_at`, if `has_factors`, two int8 for each 32 weights: of the scale and the minimum, or if
///   there is no minimum, of each half's scale. Then a block has 256 weights, and otherwise 32.
/// - At `exponent_at`, a byte: the weights fit float16 once they are divided by that power of 2.
struct PackedTable {
  const void* data;
  std::size_t stride;
  int high_at;
  int scales_at;
  int factors_at;
  int exponent_at;
  int high_bits;
  int zero;
  bool has_factors;
};

/// A kernel that finds an index out of range stores one word: from the top, 2 bits for the kind of index, 30
/// for its limit, and the index. A word of 0 is no fault.
using Fault = Pinned<std::uint64_t>;
enum class IndexKind : unsigned { id = 1, sequence, position };
inline constexpr int largest_reported_limit = (1 << 30) - 1;

/// Unless a kernel says otherwise, blocks.x counts the rows and a block has this many threads.
inline constexpr int block_threads = 256;
inline constexpr int arg_max_threads = 1024;

// Any number of blocks.y share the columns of a row.
COLLECTIVES_KERNEL embed(Table table, int table_rows, const std::int32_t* ids, Output out, int columns,
                         Fault fault);
COLLECTIVES_KERNEL rotate(Output heads, int pairs, const std::int32_t* positions, const float* frequencies,
                          int pairs_per_head, float scale);
COLLECTIVES_KERNEL gated_activation(Input gate, Input up, Output out, int columns);
/// out (+)= (products[row] + products[rows + row] / low_part_gain) * scales[row] * column_scales + bias. With
/// one part there is only products[row]. The scales and `bias` may be null.
COLLECTIVES_KERNEL join_products(Input products, int part_count, const float* scales,
                                 const float* column_scales, const float* bias, bool accumulate, Output out,
                                 int columns);
/// Writes weights[row] / scales[row] as float16. A thread's column is `input_group` weights. The rows of
/// `out` are aligned to 16 bytes.
COLLECTIVES_KERNEL unpack_rows(PackedTable weights, int inputs, Rows<std::uint16_t> out, float* scales);

COLLECTIVES_KERNEL rms_norm(Input in, const float* scale, float epsilon, Output out, int columns);
COLLECTIVES_KERNEL arg_max(Input in, int columns, std::int32_t* out);
/// Writes in[row] / scales[row] as a high 16-bit part, parts[row], and if there are two, a low one,
/// parts[rows + row]. They are padded with zeros up to their stride.
COLLECTIVES_KERNEL split_rows(Input in, int columns, Format format, int part_count, Rows<std::uint16_t> parts,
                              float* scales);

/// Products for up to 1, 2 or 4 rows that read each weight once. A warp makes `outputs_per_warp` outputs.
/// `inputs` is a multiple of `input_group`, and the rows of `in` and of a Table are aligned to 16 bytes.
inline constexpr int input_group = 8;
inline constexpr int outputs_per_warp = 4;  // on an H100, 2 took up to 1.45 times as long for 4 rows
inline constexpr int product_warps = 4;
struct ProductShape {
  int rows;
  int inputs;
  int outputs;
  bool accumulate;
};
COLLECTIVES_KERNEL multiply_1(Input in, Table weights, const float* bias, Output out, ProductShape shape);
COLLECTIVES_KERNEL multiply_2(Input in, Table weights, const float* bias, Output out, ProductShape shape);
COLLECTIVES_KERNEL multiply_4(Input in, Table weights, const float* bias, Output out, ProductShape shape);
COLLECTIVES_KERNEL multiply_packed_1(Input in, PackedTable weights, const float* bias, Output out,
                                     ProductShape shape);
COLLECTIVES_KERNEL multiply_packed_2(Input in, PackedTable weights, const float* bias, Output out,
                                     ProductShape shape);
COLLECTIVES_KERNEL multiply_packed_4(Input in, PackedTable weights, const float* bias, Output out,
                                     ProductShape shape);

/// Each head of each sequence has `tiles` tiles of 32 positions. A key or a value is `chunks` chunks of 16
/// bytes, padded with zeros. A tile holds its keys as [chunk][position], so that a warp with a lane for each
/// position reads them in order, and then its values as [position][chunk].
struct Cache {
  void* data;
  /// float32 or float16.
  Format format;
  int sequences;
  int capacity;
  int kv_heads;
  int head_size;
  int tiles;
  int chunks;
};
inline constexpr int largest_head = 512;

COLLECTIVES_KERNEL store_keys_and_values(Input keys, Input values, const std::int32_t* sequences,
                                         const std::int32_t* positions, Cache cache, Fault fault);

/// A warp serves a bundle: up to `bundle_heads` query heads of one row that share their keys. Warps are
/// counted by row, then bundle, along blocks.x; blocks.y counts the heads of keys; and blocks.z the shares
/// into which the positions are dealt. One share writes `out`. Several write `partials` for merge_shares, as
/// [row][head][share][head_size + 2]: the weighted values, the largest score and the sum of the weights.
/// Unless `pending` is null, only the heads that it marks, as [row][head], need be done.
inline constexpr int bundle_heads = 4;
inline constexpr int attention_warps = 4;
inline constexpr int most_shares = 64;
struct AttentionShape {
  int rows;
  /// Query heads to a head of keys.
  int group;
  int bundles;
  int shares;
  float scale;
};
// Each takes heads up to that size.
COLLECTIVES_KERNEL attend_64(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                             Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                             Output out);
COLLECTIVES_KERNEL attend_128(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                              Output out);
COLLECTIVES_KERNEL attend_256(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                              Output out);
COLLECTIVES_KERNEL attend_512(Input queries, const std::int32_t* sequences, const std::int32_t* positions,
                              Cache cache, AttentionShape shape, const std::uint8_t* pending, float* partials,
                              Output out);
/// blocks.y counts the query heads, and a block has `most_shares` threads.
COLLECTIVES_KERNEL merge_shares(const float* partials, int shares, const std::int32_t* sequences,
                                const std::int32_t* positions, Cache cache, const std::uint8_t* pending,
                                Output out);

/// On tensor cores, for a cache of that type with heads up to that size. A block serves `prompt_queries` of
/// the rows' query heads that share their keys, and blocks.x counts all blocks. They write all of `pending`:
/// 0 where `out` is done, and 1 where that is left to the kernels above.
inline constexpr int prompt_warps = 4;
inline constexpr int prompt_queries = 16 * prompt_warps;
COLLECTIVES_KERNEL attend_float16_prompt_64(Input queries, const std::int32_t* sequences,
                                            const std::int32_t* positions, Cache cache, AttentionShape shape,
                                            std::uint8_t* pending, Output out);
COLLECTIVES_KERNEL attend_float16_prompt_128(Input queries, const std::int32_t* sequences,
                                             const std::int32_t* positions, Cache cache, AttentionShape shape,
                                             std::uint8_t* pending, Output out);
COLLECTIVES_KERNEL attend_float32_prompt_64(Input queries, const std::int32_t* sequences,
                                            const std::int32_t* positions, Cache cache, AttentionShape shape,
                                            std::uint8_t* pending, Output out);
COLLECTIVES_KERNEL attend_float32_prompt_128(Input queries, const std::int32_t* sequences,
                                             const std::int32_t* positions, Cache cache, AttentionShape shape,
                                             std::uint8_t* pending, Output out);

}  // namespace collectives::detail::kernels
