// One rank's part of a Llama-family model, on a pipeline.
#pragma once

#include <collectives/pipeline.h>

#include <map>
#include <vector>

#include "models/llama_layers.h"

namespace collectives::detail {

/// The same on every stage.
struct StageSettings {
  BatchLimits limits{};
  Sampling sampling{};
  LogitsRules rules{};
  bool returns_logits = false;
};

/// Every rank makes the same calls: load() once or more, and then start().
class LlamaStage {
 public:
  /// The group and the model must outlive the stage.
  LlamaStage(GroupCoordinator& group, const LlamaFiles& model, const compute::ComputeDevice& device,
             const StageSettings& settings);
  LlamaStage(const LlamaStage&) = delete;
  LlamaStage& operator=(const LlamaStage&) = delete;

  /// Drops the layers that this plan gives to other ranks, and then loads those that are missing.
  void load(const pipeline::Plan& plan);
  /// With `records`, a step in which every row gives a token replays a recording of all the stage's layers,
  /// which on a GPU is one CUDA graph. The pipeline takes a Batch as parameters, and gives what
  /// make_output_layer() says.
  pipeline::Pipeline& start(bool records);

  Workspace& workspace() noexcept { return *workspace_; }
  /// In order.
  const std::vector<LlamaLayer*>& layers() const noexcept { return layers_; }

 private:
  std::vector<pipeline::LayerSpec> describe_layers();
  std::unique_ptr<LlamaLayer> make_layer(std::size_t index, Progress& progress);
  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs, pipeline::Tensors& outputs,
               const pipeline::RunLayers& run);

  GroupCoordinator& group_;
  const LlamaFiles& model_;
  StageSettings settings_;
  pipeline::Plan plan_;
  std::optional<Workspace> workspace_;
  /// By their place in the model, until the pipeline takes them.
  std::map<int, std::unique_ptr<LlamaLayer>> loaded_;
  std::vector<LlamaLayer*> layers_;
  std::optional<pipeline::Pipeline> pipeline_;
  std::vector<compute::Recording> recordings_;  // by the number of rows, less one
};

}  // namespace collectives::detail
