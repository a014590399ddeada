// One rank's part of a Llama-family model, on a pipeline.
#pragma once

#include <collectives/pipeline.h>

#include <map>
#include <vector>

#include "models/batch_relay.h"
#include "models/llama_layers.h"

namespace collectives::detail {

/// The same on every stage.
struct StageSettings {
  BatchLimits limits{};
  Sampling sampling{};
  LogitsRules rules{};
  bool returns_logits = false;
};

/// A stage has one rank, or several adjacent ones that each hold a TensorShare of its layers. The first of
/// them leads: it is the stage's rank in the pipeline, and the others follow it through each micro-batch.
///
/// Every rank makes the same calls: load() once or more, and then start().
class LlamaStage {
 public:
  /// The group and the model must outlive the stage. `tensor_parallel` divides the group's size.
  LlamaStage(GroupCoordinator& group, int tensor_parallel, const LlamaFiles& model,
             const compute::ComputeDevice& device, const StageSettings& settings);
  LlamaStage(const LlamaStage&) = delete;
  LlamaStage& operator=(const LlamaStage&) = delete;

  /// Drops the layers that this plan gives to other ranks, and then loads those that are missing.
  void load(const pipeline::Plan& plan);
  /// With `records`, a step in which every row gives a token replays a recording of all the stage's layers,
  /// which on a GPU is one CUDA graph. A stage of several ranks records nothing, since not every backend's
  /// collectives can be captured.
  void start(bool records);

  /// On the group's first rank. It takes a Batch as parameters, and gives what make_output_layer() says.
  pipeline::Pipeline& pipeline() noexcept { return *pipeline_; }
  /// On the group's first rank: ends the others' serve().
  void stop();
  void serve();
  /// Every rank calls this. The times are those of the stage's leading rank, and zero on the others.
  pipeline::StageStatistics statistics();

  Workspace& workspace() noexcept { return *workspace_; }
  /// In order.
  const std::vector<LlamaLayer*>& layers() const noexcept { return layers_; }

 private:
  void check_devices(GroupCoordinator& peers, Device device);
  std::vector<pipeline::LayerSpec> describe_layers();
  std::unique_ptr<LlamaLayer> make_layer(std::size_t index, Progress& progress);
  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs, pipeline::Tensors& outputs,
               const pipeline::RunLayers& run);
  void follow();
  void await_device();

  GroupCoordinator& group_;
  int stage_;
  /// The leading ranks, if this is one.
  std::optional<GroupCoordinator> leaders_;
  std::optional<BatchRelay> relay_;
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
