// What compute_bench times.
#pragma once

#include <collectives/compute.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::bench {

struct ModelShape {
  std::string_view name;
  std::size_t hidden;
  std::size_t mlp;
  std::size_t heads;
  std::size_t kv_heads;
  std::size_t head_size;
  std::size_t vocabulary;
};

/// SmolLM2-135M and Llama 3 8B.
inline constexpr ModelShape small_model{"small", 576, 1536, 9, 3, 64, 49152};
inline constexpr ModelShape large_model{"large", 4096, 14336, 32, 8, 128, 128256};

struct WeightFormat {
  std::string_view name() const { return quantization ? to_string(*quantization) : to_string(type); }

  /// Beside quantised weights, that of the table of embeddings.
  DataType type = DataType::bfloat16;
  std::optional<compute::Quantization> quantization{};
};

struct ComputeCase {
  std::string operation;
  std::size_t rows = 1;
  /// What one call must read and write, and compute.
  std::size_t bytes = 0;
  std::size_t flops = 0;
  /// Makes one set of operands, of random values, and returns a call on them.
  std::function<std::function<void()>()> prepare;
};

/// The cases keep a reference to `device`.
ComputeCase copy_case(compute::ComputeDevice& device);
std::vector<ComputeCase> model_cases(compute::ComputeDevice& device, const ModelShape& model,
                                     WeightFormat format);

}  // namespace collectives::bench
