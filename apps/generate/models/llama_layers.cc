#include "models/llama_layers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>

#include "models/linear.h"
#include "models/logits_processor.h"

namespace collectives::detail {
namespace {

using compute::Matrix;

Tensor allocate_rows(compute::ComputeDevice& device, std::size_t rows, std::size_t columns,
                     DataType type = DataType::float32) {
  return device.allocate({static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns)}, type);
}

Buffer first_elements(const Tensor& tensor, std::size_t count) {
  return {tensor.data.data(), count, tensor.data.type(), tensor.data.device()};
}

Matrix first_rows(const Tensor& tensor, std::size_t rows) {
  return {tensor.data, rows, static_cast<std::size_t>(tensor.shape[1])};
}

void copy_to_start(compute::ComputeDevice& device, ConstBuffer from, const Tensor& to) {
  device.copy(from, first_elements(to, from.count()));
}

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
        query_key_value_(space_.device, stored.query_key_value, {}, progress),
        attention_output_(space_.device, stored.attention_output, {}, progress),
        mlp_norm_(load_vector(space_.device, stored.mlp_norm)),
        gate_up_(space_.device, stored.gate_up, {}, progress),
        down_(space_.device, stored.down, {}, progress),
        cache_(space_.device.make_kv_cache({.sequences = space_.limits.slots,
                                            .capacity = space_.limits.positions,
                                            .kv_heads = space_.config.kv_heads,
                                            .head_size = space_.config.head_size,
                                            .type = space_.limits.cache_type})) {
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

  void add_to_hidden(Matrix in, const Linear& linear) {
    linear.multiply(space_.device, in, first_rows(space_.hidden, in.rows()), /*accumulate=*/true);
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
    const std::size_t queries = space_.config.heads * space_.config.head_size;
    const std::size_t keys = space_.config.kv_heads * space_.config.head_size;
    const Matrix all = first_rows(space_.query_key_value, rows);
    const Matrix attended = first_rows(space_.attended, rows);
    const Buffer positions = first_elements(space_.positions, rows);
    project_hidden(attention_norm_, query_key_value_, all);
    if (space_.config.query_key_norm) {
      normalize_heads(all.column_range(0, queries), query_key_norms_[0]);
      normalize_heads(all.column_range(queries, keys), query_key_norms_[1]);
    }
    space_.device.rotate(all.column_range(0, queries + keys), positions, space_.rotary_frequencies.data,
                         space_.config.rotary_scale);
    space_.device.attend(all.column_range(0, queries), all.column_range(queries, keys),
                         all.column_range(queries + keys, keys), first_elements(space_.slots, rows),
                         positions, cache_, attended);
    add_to_hidden(attended, attention_output_);
  }

  void add_mlp(std::size_t rows) {
    const std::size_t inner = space_.config.intermediate_size;
    const Matrix both = first_rows(space_.gate_up, rows);
    const Matrix gate = both.column_range(0, inner);
    project_hidden(mlp_norm_, gate_up_, both);
    space_.device.gated_activation(gate, both.column_range(inner, inner), gate);
    add_to_hidden(gate, down_);
  }

  Tensor attention_norm_;
  Linear query_key_value_;
  std::vector<Tensor> query_key_norms_;
  Linear attention_output_;
  Tensor mlp_norm_;
  Linear gate_up_;
  Linear down_;
  compute::KvCache cache_;
};

class OutputLayer final : public LlamaLayer {
 public:
  OutputLayer(Workspace& workspace, const LlamaFiles& model, const Sampling& sampling,
              const LogitsRules& rules, bool returns_logits, Progress& progress)
      : LlamaLayer(workspace),
        vocabulary_(model.config.vocabulary_size),
        chooses_on_device_(sampling.is_greedy() && !rules.changes_logits()),
        returns_logits_(returns_logits),
        norm_(load_vector(space_.device, model.output_norm)),
        head_(space_.device, model.output_head, {}, progress),
        output_rows_(allocate_rows(space_.device, space_.limits.output_rows, 1, DataType::int32)),
        logits_(allocate_rows(space_.device, space_.limits.output_rows, vocabulary_)),
        likeliest_(allocate_rows(space_.device, 2, space_.limits.output_rows, DataType::int32)),
        cpu_logits_(chooses_on_device_ && !returns_logits ? 0 : logits_.data.count()),
        tokens_(likeliest_.data.count()),
        sampler_(sampling, vocabulary_) {
    if (rules.changes_logits()) processor_.emplace(rules, space_.limits, vocabulary_);
  }

  void prepare(const BatchView& batch) override {
    const BatchSize size = size_of_batch(batch);
    if (size.output_rows > 0 && size.output_rows < size.rows) {
      copy_to_start(space_.device, batch.output_rows, output_rows_);
    }
  }

  void compute(BatchSize size) override {
    if (size.output_rows == 0) return;
    const Matrix normalized = first_rows(space_.normalized, size.output_rows);
    const Matrix logits = first_rows(logits_, size.output_rows);
    Matrix chosen = first_rows(space_.hidden, size.rows);
    if (size.output_rows < size.rows) {
      space_.device.embed(space_.hidden.data, first_elements(output_rows_, size.output_rows), normalized);
      chosen = normalized;
    }
    space_.device.rms_norm(chosen, norm_.data, space_.config.norm_epsilon, normalized);
    head_.multiply(space_.device, normalized, logits);
    if (chooses_on_device_) find_likeliest(logits);
  }

  void finish(const BatchView& batch, pipeline::Tensors& outputs) override {
    const std::size_t count = batch.output_rows.size();
    if (processor_) processor_->observe(batch);
    if (count == 0) return;
    const std::span tokens(tokens_.data(), count);
    const std::span logits(cpu_logits_.data(), cpu_logits_.empty() ? 0 : count * vocabulary_);
    if (!logits.empty()) space_.device.copy(first_elements(logits_, logits.size()), logits);
    if (chooses_on_device_)
      space_.device.copy(first_elements(likeliest_, 2 * count), std::span(tokens_).first(2 * count));
    for (std::size_t row = 0; row < count; ++row) {
      const std::int32_t sequence = batch.output_sequences[row];
      const std::int32_t position = batch.positions[batch.output_rows[row]];
      if (!chooses_on_device_) {
        std::span<const float> scores = logits.subspan(row * vocabulary_, vocabulary_);
        if (processor_) scores = processor_->apply(scores, batch.slots[batch.output_rows[row]]);
        tokens[row] = sampler_.draw(scores, sequence, position);
      } else if (!std::isfinite(std::bit_cast<float>(tokens_[count + row]))) {
        refuse_logits(sequence, position);
      }
    }
    outputs.add(Buffer(tokens));
    if (returns_logits_) outputs.add(Buffer(logits));
  }

 private:
  /// Puts each row's token in likeliest_, and after those their logits, so that one copy brings both from a
  /// GPU. A NaN wins, so a row is sound if its winner is finite.
  void find_likeliest(Matrix logits) {
    const std::size_t rows = logits.rows();
    auto* const words = static_cast<std::int32_t*>(likeliest_.data.data());
    const Device device = logits.device();
    space_.device.arg_max(logits, first_elements(likeliest_, rows));
    for (std::size_t row = 0; row < rows; ++row) {
      space_.device.embed({logits.row_range(row, 1).data(), vocabulary_, DataType::float32, device},
                          {words + row, 1, DataType::int32, device},
                          {{words + rows + row, 1, DataType::float32, device}, 1, 1});
    }
  }

  std::size_t vocabulary_;
  bool chooses_on_device_;  // if the token is the largest of the unchanged logits
  bool returns_logits_;
  Tensor norm_;
  Linear head_;
  Tensor output_rows_;
  Tensor logits_;
  Tensor likeliest_;
  std::vector<float> cpu_logits_;
  std::vector<std::int32_t> tokens_;
  Sampler sampler_;
  std::optional<LogitsProcessor> processor_;
};

}  // namespace

Workspace::Workspace(const compute::ComputeDevice& on, const ModelConfig& model, const BatchLimits& room)
    : device(on),
      config(model),
      limits(room),
      hidden(allocate_rows(device, limits.rows, config.hidden_size)),
      normalized(allocate_rows(device, limits.rows, config.hidden_size)),
      query_key_value(
          allocate_rows(device, limits.rows, (config.heads + 2 * config.kv_heads) * config.head_size)),
      attended(allocate_rows(device, limits.rows, config.heads * config.head_size)),
      gate_up(allocate_rows(device, limits.rows, 2 * config.intermediate_size)),
      positions(allocate_rows(device, limits.rows, 1, DataType::int32)),
      slots(allocate_rows(device, limits.rows, 1, DataType::int32)),
      rotary_frequencies(allocate_rows(device, config.rotary_frequencies.size(), 1)) {
  device.copy(config.rotary_frequencies, rotary_frequencies.data);
}

void Workspace::begin(const BatchView& batch, const pipeline::Tensors& inputs) {
  copy_to_start(device, batch.positions, positions);
  copy_to_start(device, batch.slots, slots);
  if (!inputs.empty())
    device.copy(inputs[0].data, first_elements(hidden, batch.tokens.size() * config.hidden_size));
}

void LlamaLayer::forward(const pipeline::Context& context, const pipeline::Tensors& /*inputs*/,
                         pipeline::Tensors& outputs) {
  const BatchView batch = read_parameters(context.parameters);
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

std::unique_ptr<LlamaLayer> make_output_layer(Workspace& workspace, const LlamaFiles& model,
                                              const Sampling& sampling, const LogitsRules& rules,
                                              bool returns_logits, Progress& progress) {
  return std::make_unique<OutputLayer>(workspace, model, sampling, rules, returns_logits, progress);
}

}  // namespace collectives::detail
