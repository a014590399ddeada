#include "models/llama_layers.h"

#include <algorithm>
#include <numeric>

namespace collectives::detail {
namespace {

using compute::Matrix;

/// The table stays on disk: a step reads just its tokens' rows, which the kernel's page cache keeps.
class EmbeddingLayer final : public LlamaLayer {
 public:
  EmbeddingLayer(Workspace& workspace, StoredTensor table)
      : LlamaLayer(workspace),
        table_(std::move(table)),
        read_(space_.limits.rows * table_.row_bytes),
        dequantized_(table_.quantization ? space_.limits.rows * space_.config.hidden_size : 0),
        rows_(allocate_rows(space_.device, space_.limits.rows, space_.config.hidden_size,
                            table_.quantization ? DataType::float32 : table_.type)),
        in_order_(allocate_rows(space_.device, space_.limits.rows, 1, DataType::int32)) {
    std::vector<std::int32_t> ids(space_.limits.rows);
    std::iota(ids.begin(), ids.end(), 0);
    space_.device.copy(ids, in_order_.data);
  }

  void prepare(const BatchView& batch) override {
    const std::size_t rows = batch.tokens.size();
    for (std::size_t row = 0; row < rows; ++row) {
      table_.read_rows(batch.tokens[row], 1,
                       std::span(read_).subspan(row * table_.row_bytes, table_.row_bytes));
    }
    ConstBuffer values(read_.data(), rows * table_.row_bytes / size_of(table_.type), table_.type);
    if (table_.quantization) {
      const std::span floats(dequantized_.data(), rows * space_.config.hidden_size);
      compute::dequantize(*table_.quantization, values, floats);
      values = floats;
    }
    copy_to_start(space_.device, values, rows_);
  }

  void compute(BatchSize size) override {
    space_.device.embed(rows_.data, first_elements(in_order_, size.rows),
                        first_rows(space_.hidden, size.rows));
    space_.broadcast_hidden(size.rows);
  }

 private:
  StoredTensor table_;
  std::vector<std::byte> read_;
  std::vector<float> dequantized_;
  Tensor rows_;
  Tensor in_order_;
};

class DecoderLayer final : public LlamaLayer {
 public:
  DecoderLayer(Workspace& workspace, const StoredDecoder& stored, Progress& progress)
      : LlamaLayer(workspace),
        attention_norm_(load_vector(space_.device, stored.attention_norm)),
        query_key_value_(space_.device, stored.query_key_value, space_.share.query_key_value, progress),
        attention_output_(space_.device, stored.attention_output, space_.share.attention_output, progress),
        mlp_norm_(load_vector(space_.device, stored.mlp_norm)),
        gate_up_(space_.device, stored.gate_up, space_.share.gate_up, progress),
        down_(space_.device, stored.down, space_.share.down, progress) {
    for (const HeadRun& run : space_.share.head_runs) {
      caches_.push_back(space_.device.make_kv_cache({.sequences = space_.limits.slots,
                                                     .capacity = space_.limits.positions,
                                                     .kv_heads = run.keys.count,
                                                     .head_size = space_.config.head_size,
                                                     .type = space_.limits.cache_type}));
    }
    for (const StoredTensor& norm : stored.query_key_norms) {
      query_key_norms_.push_back(load_vector(space_.device, norm));
    }
  }

  void compute(BatchSize size) override {
    add_attention(size.rows);
    add_mlp(size.rows);
  }

 private:
  void project_hidden(const Tensor& norm, const Linear& linear, Matrix out) {
    const Matrix normalized = first_rows(space_.normalized, out.rows());
    space_.device.rms_norm(first_rows(space_.hidden, out.rows()), norm.data, space_.config.norm_epsilon,
                           normalized);
    linear.multiply(space_.device, normalized, out);
  }

  Matrix heads_in(Matrix matrix, IndexRange heads) const {
    const IndexRange columns = heads.times(space_.config.head_size);
    return matrix.column_range(columns.first, columns.count);
  }

  /// One matrix can view the heads of a row, or one head in every row. This takes the way with fewer calls.
  void normalize_heads(Matrix heads, const Tensor& norm) {
    const std::size_t size = space_.config.head_size;
    const std::size_t count = heads.columns() / size;
    const auto heads_of_row = [&](std::size_t row) {
      return Matrix({heads.row_range(row, 1).data(), heads.columns(), DataType::float32, heads.device()},
                    count, size);
    };
    for (std::size_t at = 0; at < std::min(heads.rows(), count); ++at) {
      const Matrix part = heads.rows() < count ? heads_of_row(at) : heads.column_range(at * size, size);
      space_.device.rms_norm(part, norm.data, space_.config.norm_epsilon, part);
    }
  }

  void add_attention(std::size_t rows) {
    const TensorShare& share = space_.share;
    const Matrix all = first_rows(space_.query_key_value, rows);
    const Matrix queries = heads_in(all, {0, share.heads.count});
    const Matrix keys = heads_in(all, {share.heads.count, share.kv_heads.count});
    const Matrix values = all.column_range(queries.columns() + keys.columns(), keys.columns());
    const Matrix attended = first_rows(space_.attended, rows);
    const Buffer positions = first_elements(space_.positions, rows);
    project_hidden(attention_norm_, query_key_value_, all);
    if (space_.config.query_key_norm) {
      normalize_heads(queries, query_key_norms_[0]);
      normalize_heads(keys, query_key_norms_[1]);
    }
    space_.device.rotate(all.column_range(0, queries.columns() + keys.columns()), positions,
                         space_.rotary_frequencies.data, space_.config.rotary_scale);
    for (std::size_t index = 0; const HeadRun& run : share.head_runs) {
      space_.device.attend(heads_in(queries, run.queries), heads_in(keys, run.keys),
                           heads_in(values, run.keys), first_elements(space_.slots, rows), positions,
                           caches_[index++], heads_in(heads_in(attended, share.heads), run.queries));
    }
    space_.add_to_hidden(attended, attention_output_);
  }

  void add_mlp(std::size_t rows) {
    const IndexRange inner = space_.share.inner;
    const Matrix both = first_rows(space_.gate_up, rows);
    const Matrix gate = both.column_range(0, inner.count);
    const Matrix activated = space_.peers ? first_rows(space_.activated, rows) : gate;
    project_hidden(mlp_norm_, gate_up_, both);
    space_.device.gated_activation(gate, both.column_range(inner.count, inner.count),
                                   activated.column_range(inner.first, inner.count));
    space_.add_to_hidden(activated, down_);
  }

  Tensor attention_norm_;
  Linear query_key_value_;
  std::vector<Tensor> query_key_norms_;
  Linear attention_output_;
  Tensor mlp_norm_;
  Linear gate_up_;
  Linear down_;
  std::vector<compute::KvCache> caches_;  // by run of heads
};

}  // namespace

void LlamaLayer::forward(const pipeline::Context& context, const pipeline::Tensors& /*inputs*/,
                         pipeline::Tensors& outputs) {
  run(read_parameters(context.parameters), outputs);
}

void LlamaLayer::run(const BatchView& batch, pipeline::Tensors& outputs) {
  prepare(batch);
  compute(size_of_batch(batch));
  finish(batch, outputs);
}

void LlamaLayer::finish(const BatchView& batch, pipeline::Tensors& outputs) {
  outputs.add(first_elements(space_.hidden, batch.tokens.size() * space_.config.hidden_size),
              {std::ssize(batch.tokens), space_.hidden.shape[1]});
}

std::unique_ptr<LlamaLayer> make_embedding_layer(Workspace& workspace, const StoredTensor& table) {
  return std::make_unique<EmbeddingLayer>(workspace, table);
}

std::unique_ptr<LlamaLayer> make_decoder_layer(Workspace& workspace, const StoredDecoder& stored,
                                               Progress& progress) {
  return std::make_unique<DecoderLayer>(workspace, stored, progress);
}

}  // namespace collectives::detail
