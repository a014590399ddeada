// The last layer, which turns hidden states into tokens.
#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "models/llama_layers.h"
#include "models/logits_processor.h"

namespace collectives::detail {
namespace {

using compute::Matrix;

/// Each rank of the stage has the logits of its own part of the vocabulary. The leading one chooses.
class OutputLayer final : public LlamaLayer {
 public:
  OutputLayer(Workspace& workspace, const LlamaFiles& model, const Sampling& sampling,
              const LogitsRules& rules, bool returns_logits, Progress& progress)
      : LlamaLayer(workspace),
        vocabulary_(model.config.vocabulary_size),
        ranks_(space_.peers ? space_.peers->size() : 1),
        widest_part_((vocabulary_ + ranks_ - 1) / ranks_),
        chooses_on_device_(sampling.is_greedy() && !rules.changes_logits()),
        returns_logits_(returns_logits),
        norm_(load_vector(space_.device, model.output_norm)),
        head_(space_.device, model.output_head, space_.share.output_head, progress),
        output_rows_(allocate_rows(space_.device, space_.limits.output_rows, 1, DataType::int32)),
        logits_(allocate_rows(space_.device, space_.limits.output_rows, space_.share.vocabulary.count)),
        likeliest_(allocate_rows(space_.device, 2, space_.limits.output_rows, DataType::int32)),
        candidates_(ranks_ * likeliest_.data.count()),
        tokens_(space_.limits.output_rows) {
    const std::size_t rows = needs_logits() ? space_.limits.output_rows : 0;
    if (space_.peers) logit_parts_.resize((space_.leads() ? ranks_ : 1) * rows * widest_part_);
    if (!space_.leads()) return;
    cpu_logits_.resize(rows * vocabulary_);
    sampler_.emplace(sampling, vocabulary_);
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
    if (needs_logits()) collect_logits(count);
    if (chooses_on_device_) collect(first_elements(likeliest_, 2 * count), std::span(candidates_), 2 * count);
    if (!sampler_) return;
    for (std::size_t row = 0; row < count; ++row) {
      const std::int32_t sequence = batch.output_sequences[row];
      const std::int32_t position = batch.positions[batch.output_rows[row]];
      if (!chooses_on_device_) {
        std::span<const float> scores = std::span(cpu_logits_).subspan(row * vocabulary_, vocabulary_);
        if (processor_)
          scores = processor_->apply(scores, batch.slots[batch.output_rows[row]], batch.output_indices[row]);
        tokens_[row] = sampler_->draw(scores, sequence, position);
      } else if (!std::isfinite(take_best_candidate(row, count))) {
        refuse_logits(sequence, position);
      }
    }
    outputs.add(Buffer(std::span(tokens_).first(count)));
    if (returns_logits_) outputs.add(Buffer(std::span(cpu_logits_).first(count * vocabulary_)));
  }

 private:
  bool needs_logits() const noexcept { return !chooses_on_device_ || returns_logits_; }

  /// Puts each row's token in likeliest_, and after those their logits, so that one copy brings both from a
  /// GPU. A NaN wins, so a row is sound if its winner is finite.
  void find_likeliest(Matrix logits) {
    const std::size_t rows = logits.rows();
    auto* const words = static_cast<std::int32_t*>(likeliest_.data.data());
    const Device device = logits.device();
    space_.device.arg_max(logits, first_elements(likeliest_, rows));
    for (std::size_t row = 0; row < rows; ++row) {
      space_.device.embed({logits.row_range(row, 1).data(), logits.columns(), DataType::float32, device},
                          {words + row, 1, DataType::int32, device},
                          {{words + rows + row, 1, DataType::float32, device}, 1, 1});
    }
  }

  /// Brings every rank's `own` to the leading rank's CPU, each at the start of a block of `all`.
  template <class T>
  void collect(ConstBuffer own, std::span<T> all, std::size_t block) {
    space_.device.copy(own, all.first(own.count()));
    if (space_.peers)
      space_.peers->gather(all.first(block), all.first(space_.leads() ? ranks_ * block : 0), 0);
  }

  void collect_logits(std::size_t rows) {
    const Buffer own = first_elements(logits_, rows * space_.share.vocabulary.count);
    collect(own, std::span(space_.peers ? logit_parts_ : cpu_logits_), rows * widest_part_);
    if (!space_.peers || !space_.leads()) return;
    for (int rank = 0; rank < ranks_; ++rank) {
      const IndexRange part = share_of(vocabulary_, rank, ranks_);
      for (std::size_t row = 0; row < rows; ++row) {
        std::copy_n(&logit_parts_[rank * rows * widest_part_ + row * part.count], part.count,
                    &cpu_logits_[row * vocabulary_ + part.first]);
      }
    }
  }

  /// Chooses among the ranks' likeliest tokens as arg_max() does, and returns the logit.
  float take_best_candidate(std::size_t row, std::size_t rows) {
    float best = 0;
    for (int rank = 0; rank < ranks_ && !std::isnan(best); ++rank) {
      const std::span words = std::span(candidates_).subspan(2 * rows * rank);
      const auto logit = std::bit_cast<float>(words[rows + row]);
      if (rank > 0 && logit <= best) continue;
      best = logit;
      tokens_[row] = static_cast<std::int32_t>(share_of(vocabulary_, rank, ranks_).first) + words[row];
    }
    return best;
  }

  std::size_t vocabulary_;
  int ranks_;
  std::size_t widest_part_;  // of the vocabulary
  bool chooses_on_device_;   // if the token is the largest of the unchanged logits
  bool returns_logits_;
  Tensor norm_;
  Linear head_;
  Tensor output_rows_;
  Tensor logits_;
  Tensor likeliest_;
  std::vector<std::int32_t> candidates_;  // each rank's likeliest_
  std::vector<float> logit_parts_;        // each rank's logits_
  std::vector<float> cpu_logits_;
  std::vector<std::int32_t> tokens_;
  std::optional<Sampler> sampler_;
  std::optional<LogitsProcessor> processor_;
};

}  // namespace

std::unique_ptr<LlamaLayer> make_output_layer(Workspace& workspace, const LlamaFiles& model,
                                              const Sampling& sampling, const LogitsRules& rules,
                                              bool returns_logits, Progress& progress) {
  return std::make_unique<OutputLayer>(workspace, model, sampling, rules, returns_logits, progress);
}

}  // namespace collectives::detail
