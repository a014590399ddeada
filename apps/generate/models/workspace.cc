#include "models/workspace.h"

namespace collectives::detail {

Workspace::Workspace(const compute::ComputeDevice& on, const ModelConfig& model, const BatchLimits& room,
                     const std::optional<GroupCoordinator>& stage_ranks)
    : device(on),
      config(model),
      limits(room),
      peers(stage_ranks),
      share(config, peers ? peers->rank() : 0, peers ? peers->size() : 1),
      hidden(allocate_rows(device, limits.rows, config.hidden_size)),
      normalized(allocate_rows(device, limits.rows, config.hidden_size)),
      query_key_value(allocate_rows(device, limits.rows,
                                    (share.heads.count + 2 * share.kv_heads.count) * config.head_size)),
      attended(allocate_rows(device, limits.rows, config.heads * config.head_size)),
      gate_up(allocate_rows(device, limits.rows, 2 * share.inner.count)),
      activated(allocate_rows(device, peers ? limits.rows : 0, config.intermediate_size)),
      positions(allocate_rows(device, limits.rows, 1, DataType::int32)),
      slots(allocate_rows(device, limits.rows, 1, DataType::int32)),
      rotary_frequencies(allocate_rows(device, config.rotary_frequencies.size(), 1)) {
  device.copy(config.rotary_frequencies, rotary_frequencies.data);
}

void Workspace::begin(const BatchView& batch, const pipeline::Tensors& inputs) {
  const std::size_t rows = batch.tokens.size();
  copy_to_start(device, batch.positions, positions);
  copy_to_start(device, batch.slots, slots);
  if (!inputs.empty()) device.copy(inputs[0].data, first_elements(hidden, rows * config.hidden_size));
  // The first stage's leading rank has hidden states only after its embedding layer.
  if (!inputs.empty() || !leads()) broadcast_hidden(rows);
}

void Workspace::broadcast_hidden(std::size_t rows) {
  if (peers) peers->broadcast(first_elements(hidden, rows * config.hidden_size), 0, {device.stream()});
}

void Workspace::add_to_hidden(compute::ConstMatrix in, const Linear& columns) {
  // Only one term of the sum holds what the stream had before.
  columns.multiply(device, in, first_rows(hidden, in.rows()), /*accumulate=*/leads());
  if (peers) {
    peers->all_reduce(first_elements(hidden, in.rows() * config.hidden_size), ReduceOp::sum,
                      {device.stream()});
  }
}

}  // namespace collectives::detail
