// The quantised formats of weights. Link to collectives::compute.
#pragma once

#include <collectives/buffer.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace collectives::compute {

/// A row is a run of blocks, each with the bytes that a GGUF file has for the type of that name.
enum class Quantization : std::uint8_t { q4_0, q4_1, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k };

struct BlockSize {
  /// 32, or 256 for the formats that end in K.
  std::size_t weights = 0;
  std::size_t bytes = 0;
};

/// These throw invalid_argument for a value that is no Quantization.
BlockSize block_size(Quantization format);
/// Such as "Q4_K".
std::string_view to_string(Quantization format);

/// The weights that whole blocks stand for. `blocks` is uint8 on the CPU, and `weights` has one element for
/// each. It allocates nothing.
void dequantize(Quantization format, ConstBuffer blocks, std::span<float> weights);

}  // namespace collectives::compute
