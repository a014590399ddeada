#include "checkpoint/cuda/combiner.h"

#include <algorithm>

#include "checkpoint/cuda/kernels.h"
#include "cuda/gpu.h"

extern "C" const unsigned char collectives_checkpoint_kernels[];

namespace collectives::detail {
namespace {

using kernels::ShardBatch;

/// A thread takes several turns, so that it checks its stripe's alignment less often than it loads.
constexpr std::size_t bytes_per_block =
    std::size_t{4} * kernels::combine_threads * kernels::combine_bytes_per_thread;

kernels::ProductTable product_table(const Combination& combination, std::size_t output, std::size_t input) {
  const auto four_products = [&](unsigned first, int shift) {
    std::uint32_t word = 0;
    for (unsigned byte = 0; byte < 4; ++byte) {
      const auto value = static_cast<std::uint8_t>((first + byte) << shift);
      word |= std::uint32_t{combination.term(output, input, value)} << byte * 8;
    }
    return word;
  };
  return {{four_products(0, 0), four_products(4, 0)},
          {four_products(0, 3), four_products(4, 3)},
          four_products(0, 6)};
}

class KernelCombiner final : public GpuCombiner {
 public:
  explicit KernelCombiner(const std::shared_ptr<const Gpu>& gpu)
      : library(gpu, collectives_checkpoint_kernels) {}

  void apply(const Combination& combination, std::span<const ConstBuffer> in, std::span<const Buffer> out,
             Stream stream) const override {
    const Gpu::Scope scope(library.gpu());
    for (std::size_t output = 0; output < combination.outputs(); output += ShardBatch::most_outputs) {
      for (std::size_t input = 0; input < combination.inputs(); input += ShardBatch::most_inputs) {
        apply_tile(combination, input, output, in, out, stream);
      }
    }
  }

  KernelLibrary library;
  COLLECTIVES_IMPORT_KERNEL(combine_shards);

 private:
  /// As many inputs and outputs as one launch takes, from these on, for all stripes.
  void apply_tile(const Combination& combination, std::size_t first_input, std::size_t first_output,
                  std::span<const ConstBuffer> in, std::span<const Buffer> out, Stream stream) const {
    const auto inputs = std::min<std::size_t>(combination.inputs() - first_input, ShardBatch::most_inputs);
    const auto outputs =
        std::min<std::size_t>(combination.outputs() - first_output, ShardBatch::most_outputs);
    ShardBatch batch{};
    batch.inputs = static_cast<int>(inputs);
    batch.outputs = static_cast<int>(outputs);
    batch.accumulate = first_input != 0;
    for (std::size_t input = 0; input < inputs; ++input) {
      for (std::size_t output = 0; output < outputs; ++output) {
        batch.tables[input][output] = product_table(combination, first_output + output, first_input + input);
      }
    }
    const auto room =
        std::min<std::size_t>(ShardBatch::most_shards / (inputs + outputs), ShardBatch::most_stripes);
    while (!out.empty()) {
      unsigned stripes = 0;
      std::uint8_t** next = batch.shards;
      for (; stripes < room && !out.empty(); ++stripes) {
        batch.sizes[stripes] = out[0].size_bytes();
        for (const ConstBuffer& shard : in.subspan(first_input, inputs)) {
          *next++ = static_cast<std::uint8_t*>(const_cast<void*>(shard.data()));
        }
        for (const Buffer& shard : out.subspan(first_output, outputs))
          *next++ = static_cast<std::uint8_t*>(shard.data());
        in = in.subspan(combination.inputs());
        out = out.subspan(combination.outputs());
      }
      std::fill(next, std::end(batch.shards), nullptr);
      const std::size_t longest = *std::max_element(batch.sizes, batch.sizes + stripes);
      const auto blocks = static_cast<unsigned>((longest + bytes_per_block - 1) / bytes_per_block);
      if (blocks != 0) combine_shards({stream, dim3(blocks, stripes), kernels::combine_threads}, batch);
    }
  }
};

}  // namespace

std::unique_ptr<GpuCombiner> make_gpu_combiner(int index) {
  const auto gpu = std::make_shared<const Gpu>(index);
  const Gpu::Scope scope(*gpu);
  return std::make_unique<KernelCombiner>(gpu);
}

}  // namespace collectives::detail
