// The first rank's part in a generation: it feeds the pipeline, and keeps what comes back.
#pragma once

#include "models/generator.h"
#include "models/llama_stage.h"

namespace collectives::detail {

class Leader {
 public:
  /// All but the rules must outlive it.
  Leader(LlamaStage& stage, const GenerationRequest& request, BatchingRules rules, Answers& answers)
      : stage_(stage), request_(request), rules_(std::move(rules)), answers_(answers) {}

  void answer_prompts();
  /// Answers Answers::open_turn, and clears it.
  void answer_turn();

 private:
  /// The prompts belong to the sequences from `first` on.
  void run(std::span<const Tokens> prompts, std::size_t first, std::size_t cached_tokens);
  void feed(Batcher& batcher, std::size_t first);
  void announce_tokens(const Batch& batch, const pipeline::Tensors& outputs, const Batcher& batcher,
                       std::size_t first) const;

  LlamaStage& stage_;
  const GenerationRequest& request_;
  BatchingRules rules_;
  Answers& answers_;
  /// The tokens of a conversation whose keys and values the stages hold.
  Tokens cached_;
};

}  // namespace collectives::detail
