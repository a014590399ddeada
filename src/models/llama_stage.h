// One rank's part of a Llama-family model, on a pipeline.
#pragma once

#include <collectives/pipeline.h>

#include <vector>

#include "models/llama_layers.h"

namespace collectives::detail {

/// The same on every stage.
struct StageSettings {
  BatchLimits limits{};
  Sampling sampling{};
  bool returns_logits = false;
};

class LlamaStage {
 public:
  /// Every rank calls this, and loads its own weights. With `records`, a step in which every row gives a
  /// token replays a recording of all the stage's layers, which on a GPU is one CUDA graph. The model must
  /// outlive the stage.
  LlamaStage(GroupCoordinator& group, const LlamaFiles& model, const compute::ComputeDevice& device,
             const pipeline::Plan& plan, const StageSettings& settings, bool records);
  LlamaStage(const LlamaStage&) = delete;
  LlamaStage& operator=(const LlamaStage&) = delete;

  /// It takes a Batch as parameters, and gives what make_output_layer() says.
  pipeline::Pipeline& pipeline() noexcept { return *pipeline_; }

 private:
  std::vector<pipeline::LayerSpec> describe_layers(const LlamaFiles& model, const StageSettings& settings);
  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs, pipeline::Tensors& outputs,
               const pipeline::RunLayers& run);

  std::optional<Workspace> workspace_;
  std::vector<LlamaLayer*> layers_;  // owned by the pipeline
  std::optional<pipeline::Pipeline> pipeline_;
  std::vector<compute::Recording> recordings_;  // by the number of rows, less one
};

}  // namespace collectives::detail
