// What the first stage tells the others about a micro-batch.
#pragma once

#include <collectives/layer.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace collectives::detail {

template <class List>
struct BatchLists {
  // One entry for each row.
  List tokens;
  List positions;
  /// The sequence's place in the caches of keys and values.
  List slots;

  // One entry for each row that a new token follows.
  List output_rows;
  /// The index of that row's prompt.
  List output_sequences;
  /// How many new tokens that prompt has already.
  List output_indices;

  static constexpr std::size_t list_count = 6;

  std::array<List*, list_count> lists() {
    return {&tokens, &positions, &slots, &output_rows, &output_sequences, &output_indices};
  }
};

using Batch = BatchLists<std::vector<std::int32_t>>;
using BatchView = BatchLists<std::span<const std::int32_t>>;

inline void write_parameters(Batch& batch, pipeline::Tensors& parameters) {
  parameters.clear();
  for (auto* list : batch.lists()) parameters.add(Buffer(*list));
}

inline BatchView read_parameters(const pipeline::Tensors& parameters) {
  const auto list = [&](std::size_t index) { return parameters.values<std::int32_t>(index); };
  return {list(0), list(1), list(2), list(3), list(4), list(5)};
}

/// What the stages must have room for.
struct BatchLimits {
  std::size_t rows = 0;
  std::size_t output_rows = 0;
  std::size_t slots = 0;
  std::size_t positions = 0;
  /// Of keys and values.
  DataType cache_type = DataType::float32;
};

}  // namespace collectives::detail
