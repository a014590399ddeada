// What the layers of one rank share.
#pragma once

#include <collectives/compute.h>
#include <collectives/group.h>

#include <optional>

#include "models/batch.h"
#include "models/tensor_share.h"

namespace collectives::detail {

/// Its memory never moves, which lets a recording refer to it.
struct Workspace {
  Workspace(const compute::ComputeDevice& on, const ModelConfig& model, const BatchLimits& room,
            const std::optional<GroupCoordinator>& stage_ranks);

  /// Whether this is the rank of its stage that deals with the other stages.
  bool leads() const noexcept { return !peers || peers->is_first_rank(); }

  /// Takes in a micro-batch. `inputs` has the previous stage's hidden states, or nothing.
  void begin(const BatchView& batch, const pipeline::Tensors& inputs);
  /// Gives the stage's other ranks the leading one's hidden states.
  void broadcast_hidden(std::size_t rows);
  /// Adds the product of `in` and the whole of a matrix, of which each rank has some columns.
  void add_to_hidden(compute::ConstMatrix in, const Linear& columns);

  compute::ComputeDevice device;
  const ModelConfig& config;
  BatchLimits limits;
  /// The ranks of the stage, if it has several.
  std::optional<GroupCoordinator> peers;
  TensorShare share;

  /// The residual stream, which each layer updates in place. It has the same bits on all of the peers.
  Tensor hidden;
  Tensor normalized;
  Tensor query_key_value;
  /// For all heads. Those of other ranks stay zero.
  Tensor attended;
  Tensor gate_up;
  /// Likewise for all columns of the MLP. A lone rank needs none, since it works in place.
  Tensor activated;
  Tensor positions;
  Tensor slots;
  Tensor rotary_frequencies;
};

inline Tensor allocate_rows(compute::ComputeDevice& device, std::size_t rows, std::size_t columns,
                            DataType type = DataType::float32) {
  return device.allocate({static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns)}, type);
}

inline Buffer first_elements(const Tensor& tensor, std::size_t count) {
  return {tensor.data.data(), count, tensor.data.type(), tensor.data.device()};
}

inline compute::Matrix first_rows(const Tensor& tensor, std::size_t rows) {
  return {tensor.data, rows, static_cast<std::size_t>(tensor.shape[1])};
}

inline void copy_to_start(compute::ComputeDevice& device, ConstBuffer from, const Tensor& to) {
  device.copy(from, first_elements(to, from.count()));
}

}  // namespace collectives::detail
