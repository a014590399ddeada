// How tensor parallelism divides each layer among the ranks of a stage.
#pragma once

#include <vector>

#include "models/linear.h"

namespace collectives::detail {

/// Query heads that an equal number share each head of keys and values. Both count within a TensorShare.
struct HeadRun {
  IndexRange queries;
  IndexRange keys;
};

/// One rank's part. It computes its own heads and its own columns of the MLP, so the products that end those
/// two blocks are partial sums.
struct TensorShare {
  TensorShare(const ModelConfig& config, int rank, int ranks);

  std::size_t matrix_bytes(const StoredDecoder& decoder) const;
  /// The tensors of these layers, each cut down to the rows that the rank reads.
  std::vector<StoredTensor> tensors_to_read(const LlamaFiles& model, const std::vector<int>& layers) const;

  IndexRange heads;
  /// Two ranks both hold a head of keys and values if each has queries for it.
  IndexRange kv_heads;
  std::vector<HeadRun> head_runs;
  IndexRange inner;
  IndexRange vocabulary;

  LinearSlice query_key_value;
  LinearSlice attention_output;
  LinearSlice gate_up;
  LinearSlice down;
  LinearSlice output_head;
};

/// Throws invalid_argument for more ranks than can be given work.
void check_tensor_parallel(const ModelConfig& config, int ranks);

/// Of `count` items that are divided as evenly as whole `unit`s allow.
IndexRange share_of(std::size_t count, int rank, int ranks, std::size_t unit = 1);

}  // namespace collectives::detail
