// The embedding, decoder and output layers of the Llama family.
#pragma once

#include <collectives/compute.h>
#include <collectives/layer.h>

#include <memory>

#include "models/sampler.h"
#include "models/workspace.h"

namespace collectives::detail {

struct BatchSize {
  std::size_t rows = 0;
  std::size_t output_rows = 0;
};

inline BatchSize size_of_batch(const BatchView& batch) {
  return {batch.tokens.size(), batch.output_rows.size()};
}

/// A layer on a Workspace. It works in three parts, because only the middle one can be recorded.
class LlamaLayer : public pipeline::Layer {
 public:
  explicit LlamaLayer(Workspace& workspace) : space_(workspace) {}

  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs,
               pipeline::Tensors& outputs) final;
  /// All three parts.
  void run(const BatchView& batch, pipeline::Tensors& outputs);

  /// Brings what the layer needs from the CPU.
  virtual void prepare(const BatchView& /*batch*/) {}
  /// Issues the device's operations.
  virtual void compute(BatchSize size) = 0;
  /// The default passes the hidden states on.
  virtual void finish(const BatchView& batch, pipeline::Tensors& outputs);

 protected:
  Workspace& space_;
};

std::unique_ptr<LlamaLayer> make_embedding_layer(Workspace& workspace, const StoredTensor& table);
std::unique_ptr<LlamaLayer> make_decoder_layer(Workspace& workspace, const StoredDecoder& stored,
                                               Progress& progress);
/// The layer's outputs are the new tokens and, with `returns_logits`, their logits as they were before the
/// rules. Of a stage's ranks, only the leading one has outputs.
std::unique_ptr<LlamaLayer> make_output_layer(Workspace& workspace, const LlamaFiles& model,
                                              const Sampling& sampling, const LogitsRules& rules,
                                              bool returns_logits, Progress& progress);

}  // namespace collectives::detail
