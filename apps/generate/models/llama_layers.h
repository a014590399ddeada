// The embedding, decoder and output layers of the Llama family.
#pragma once

#include <collectives/compute.h>
#include <collectives/layer.h>

#include <memory>

#include "models/batch.h"
#include "models/llama_files.h"
#include "models/sampler.h"

namespace collectives::detail {

struct BatchSize {
  std::size_t rows = 0;
  std::size_t output_rows = 0;
};

inline BatchSize size_of_batch(const BatchView& batch) {
  return {batch.tokens.size(), batch.output_rows.size()};
}

/// The memory that the layers of a stage share. It never moves, which lets a recording refer to it.
struct Workspace {
  Workspace(const compute::ComputeDevice& on, const ModelConfig& model, const BatchLimits& room);

  /// Takes in a micro-batch. `inputs` has the previous stage's hidden states, or nothing.
  void begin(const BatchView& batch, const pipeline::Tensors& inputs);

  compute::ComputeDevice device;
  const ModelConfig& config;
  BatchLimits limits;

  /// The residual stream, which each layer updates in place.
  Tensor hidden;
  Tensor normalized;
  Tensor query_key_value;
  Tensor attended;
  Tensor gate_up;
  Tensor positions;
  Tensor slots;
  Tensor rotary_frequencies;
};

/// A layer on a Workspace. It works in three parts, because only the middle one can be recorded.
class LlamaLayer : public pipeline::Layer {
 public:
  explicit LlamaLayer(Workspace& workspace) : space_(workspace) {}

  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs,
               pipeline::Tensors& outputs) final;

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
/// rules.
std::unique_ptr<LlamaLayer> make_output_layer(Workspace& workspace, const LlamaFiles& model,
                                              const Sampling& sampling, const LogitsRules& rules,
                                              bool returns_logits, Progress& progress);

}  // namespace collectives::detail
