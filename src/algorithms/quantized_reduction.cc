#include "algorithms/quantized_reduction.h"

#include "algorithms/tuning.h"

namespace collectives::detail::algorithms {

void all_reduce_quantized(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out) {
  const std::size_t element = size_of(reduction.type);
  const std::size_t block_bytes = QuantizedBlock::size * element;
  const std::size_t chunk_bytes = quantized_chunk_bytes / sizeof(QuantizedBlock) * block_bytes;
  const auto scale = static_cast<float>(reduction.op == ReduceOp::avg ? 1 / reduction.divisor : 1);
  for (std::size_t offset = 0; offset < in.size(); offset += chunk_bytes) {
    const Bytes chunk = slice(in, offset, chunk_bytes);
    const TemporaryBuffer storage((chunk.size() + block_bytes - 1) / block_bytes * sizeof(QuantizedBlock));
    auto* const blocks = reinterpret_cast<QuantizedBlock*>(storage.data());
    quantize(reduction.type, chunk.data(), chunk.size() / element, scale, blocks);
    reduce(peers, {DataType::uint8, sum_of_blocks}, storage.bytes(), storage.bytes(), every_rank);
    dequantize(reduction.type, blocks, chunk.size() / element, &out[offset]);
  }
}

}  // namespace collectives::detail::algorithms
