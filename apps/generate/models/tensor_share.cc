#include "models/tensor_share.h"

#include <algorithm>

#include "base/errors.h"

namespace collectives::detail {
namespace {

/// A CPU rounds the input of a quantised product in runs of this many columns. A cut between two runs leaves
/// that rounding as it is on one rank.
constexpr std::size_t rounding_run = 32;

std::vector<HeadRun> find_head_runs(IndexRange heads, IndexRange kv_heads, std::size_t group) {
  std::vector<HeadRun> runs;
  for (std::size_t index = 0; index < kv_heads.count; ++index) {
    const std::size_t head = kv_heads.first + index;
    const std::size_t first = std::max(head * group, heads.first);
    const std::size_t count = std::min((head + 1) * group, heads.end()) - first;
    if (runs.empty() || runs.back().queries.count != count * runs.back().keys.count) {
      runs.push_back({{first - heads.first, 0}, {index, 0}});
    }
    runs.back().queries.count += count;
    ++runs.back().keys.count;
  }
  return runs;
}

}  // namespace

IndexRange share_of(std::size_t count, int rank, int ranks, std::size_t unit) {
  const auto border = [&](std::size_t index) {
    return std::min((count + unit - 1) / unit * index / ranks * unit, count);
  };
  return {border(rank), border(rank + 1) - border(rank)};
}

void check_tensor_parallel(const ModelConfig& config, int ranks) {
  for (const auto& [count, what] : {std::pair{config.heads, "attention heads"},
                                    {config.intermediate_size, "columns in its MLP"},
                                    {config.vocabulary_size, "tokens"}}) {
    if (std::cmp_less(count, ranks)) {
      throw_invalid("{}: the model has {} {}, which is too few for {} tensor-parallel ranks", config.path,
                    count, what, ranks);
    }
  }
}

TensorShare::TensorShare(const ModelConfig& config, int rank, int ranks) {
  check_tensor_parallel(config, ranks);
  const std::size_t group = config.heads / config.kv_heads;
  heads = share_of(config.heads, rank, ranks);
  kv_heads.first = heads.first / group;
  kv_heads.count = (heads.end() - 1) / group + 1 - kv_heads.first;
  head_runs = find_head_runs(heads, kv_heads, group);
  inner = share_of(config.intermediate_size, rank, ranks,
                   config.intermediate_size >= rounding_run * ranks ? rounding_run : 1);
  vocabulary = share_of(config.vocabulary_size, rank, ranks);

  const IndexRange queries = heads.times(config.head_size);
  const IndexRange keys = kv_heads.times(config.head_size);
  query_key_value = {.rows = {queries, keys, keys}};
  attention_output = {.columns = queries, .has_bias = rank == 0};
  gate_up = {.rows = {inner, inner}};
  down = {.columns = inner, .has_bias = rank == 0};
  output_head = {.rows = {vocabulary}};
}

std::size_t TensorShare::matrix_bytes(const StoredDecoder& decoder) const {
  return detail::matrix_bytes(decoder.query_key_value, query_key_value) +
         detail::matrix_bytes(decoder.attention_output, attention_output) +
         detail::matrix_bytes(decoder.gate_up, gate_up) + detail::matrix_bytes(decoder.down, down);
}

std::vector<StoredTensor> TensorShare::tensors_to_read(const LlamaFiles& model,
                                                       const std::vector<int>& layers) const {
  std::vector<StoredTensor> all;
  for (const std::size_t layer : layers) {
    std::vector<StoredTensor> own = model.tensors(layer);
    const auto cut = [&](const StoredLinear& stored, const LinearSlice& slice) {
      for (std::size_t index = 0; const IndexRange& rows : slice.rows) {
        StoredTensor& matrix = *std::ranges::find(own, stored.weights[index++].name, &StoredTensor::name);
        matrix.offset += rows.first * matrix.row_bytes;
        matrix.rows = rows.count;
      }
    };
    if (layer > model.decoders.size()) {
      cut(model.output_head, output_head);
    } else if (layer > 0) {
      cut(model.decoders[layer - 1].query_key_value, query_key_value);
      cut(model.decoders[layer - 1].gate_up, gate_up);
    }
    std::ranges::move(own, std::back_inserter(all));
  }
  return all;
}

}  // namespace collectives::detail
