#include "models/llama_stage.h"

#include "base/errors.h"
#include "models/model_transfer.h"
#include "models/together.h"

namespace collectives::detail {

LlamaStage::LlamaStage(GroupCoordinator& group, int tensor_parallel, const LlamaFiles& model,
                       const compute::ComputeDevice& device, const StageSettings& settings)
    : group_(group),
      stage_(group.rank() / tensor_parallel),
      leaders_(group),
      model_(model),
      settings_(settings) {
  std::optional<GroupCoordinator> peers;
  if (tensor_parallel > 1) {
    std::vector<std::vector<int>> stages(group.size() / tensor_parallel);
    std::vector<int> leaders;
    for (int rank = 0; rank < group.size(); ++rank) {
      stages[rank / tensor_parallel].push_back(rank);
      if (rank % tensor_parallel == 0) leaders.push_back(rank);
    }
    peers = group.split_group(stages, {.name = "tensor-parallel"});
    leaders_ = group.split_group({leaders}, {.name = "stages"});
    relay_.emplace(*peers, settings.limits);
    check_devices(*peers, device.device());
  }
  fail_together(group, [&](Progress&) { workspace_.emplace(device, model.config, settings.limits, peers); });
}

/// A collective cannot mix the memory of CPUs and GPUs.
void LlamaStage::check_devices(GroupCoordinator& peers, Device device) {
  const std::vector<std::string> kinds = peers.all_gather_bytes(device.is_cpu() ? "a CPU" : "a GPU");
  fail_together(group_, [&](Progress&) {
    if (kinds[peers.rank()] == kinds.front()) return;
    throw_invalid(
        "it computes on {}, but the first rank of its stage on {}; give them one kind with --device",
        kinds[peers.rank()], kinds.front());
  });
}

// A factory could load its layer too, but the pipeline would not see that a slow one is making progress.
void LlamaStage::load(const pipeline::Plan& plan) {
  std::vector<int> own = pipeline::layers_of_stage(describe_layers(), plan, stage_);
  // The embedding is the leading rank's alone.
  if (!workspace_->leads()) std::erase(own, 0);
  plan_ = plan;
  layers_.clear();
  std::erase_if(loaded_, [&](const auto& held) { return !std::ranges::binary_search(own, held.first); });
  fetch_tensors(group_, model_, workspace_->share.tensors_to_read(model_, own));
  fail_together(group_, [&](Progress& progress) {
    for (const int index : own) {
      std::unique_ptr<LlamaLayer>& layer = loaded_[index];
      if (!layer) layer = make_layer(index, progress);
      layers_.push_back(layer.get());
    }
  });
}

void LlamaStage::start(bool records) {
  compute::ComputeDevice& device = workspace_->device;
  if (leaders_) {
    pipeline::PipelineOptions options{.device = device.device()};
    if (device.device().is_cuda()) options.stream = device.stream();
    if (workspace_->peers) options.layer_groups = {*workspace_->peers};
    options.around_forward = [this](auto&... arguments) { forward(arguments...); };
    pipeline_.emplace(*leaders_, describe_layers(), plan_, options);
  }

  fail_together(group_, [&](Progress&) {
    for (std::size_t rows = 1; records && !relay_ && rows <= settings_.limits.output_rows; ++rows) {
      recordings_.push_back(device.record([this, rows] {
        for (LlamaLayer* layer : layers_) layer->compute({rows, rows});
      }));
    }
    device.synchronize();
  });
}

void LlamaStage::stop() {
  pipeline_->stop();
  if (relay_) relay_->send({});
}

void LlamaStage::serve() {
  if (!pipeline_) return follow();
  pipeline_->serve();
  if (relay_) relay_->send({});
}

pipeline::StageStatistics LlamaStage::statistics() {
  return pipeline_ ? pipeline_->gather_statistics()[stage_] : pipeline::StageStatistics();
}

void LlamaStage::follow() {
  const pipeline::Tensors no_inputs;
  pipeline::Tensors outputs;
  try {
    while (const std::optional<BatchView> batch = relay_->receive()) {
      workspace_->begin(*batch, no_inputs);
      for (LlamaLayer* layer : layers_) {
        outputs.clear();
        layer->run(*batch, outputs);
      }
      await_device();
    }
  } catch (const Error& error) {
    workspace_->peers->fail(error);
    throw;
  }
}

/// A collective on a GPU can fail after it has returned, and what it then leaves must not be passed on.
void LlamaStage::await_device() {
  const compute::ComputeDevice& device = workspace_->device;
  if (workspace_->peers && device.device().is_cuda()) workspace_->peers->synchronize(device.stream());
}

std::vector<pipeline::LayerSpec> LlamaStage::describe_layers() {
  const auto take = [this](const pipeline::LayerSetup& setup) -> std::unique_ptr<pipeline::Layer> {
    return std::move(loaded_.at(setup.index));
  };
  std::vector<pipeline::LayerSpec> specs(model_.decoders.size() + 2, {"decoder", take});
  specs.front() = {"embedding", take, pipeline::LayerKind::head};
  specs.back() = {"output", take, pipeline::LayerKind::tail};
  return specs;
}

std::unique_ptr<LlamaLayer> LlamaStage::make_layer(std::size_t index, Progress& progress) {
  if (index == 0) return make_embedding_layer(*workspace_, model_.embedding);
  if (index <= model_.decoders.size())
    return make_decoder_layer(*workspace_, model_.decoders[index - 1], progress);
  return make_output_layer(*workspace_, model_, settings_.sampling, settings_.rules, settings_.returns_logits,
                           progress);
}

void LlamaStage::forward(const pipeline::Context& context, const pipeline::Tensors& inputs,
                         pipeline::Tensors& outputs, const pipeline::RunLayers& run) {
  const BatchView batch = read_parameters(context.parameters);
  const BatchSize size = size_of_batch(batch);
  if (relay_) relay_->send(batch);
  workspace_->begin(batch, inputs);
  if (size.output_rows < size.rows || size.rows > recordings_.size()) {
    run(inputs, outputs);
    await_device();
    return;
  }
  for (LlamaLayer* layer : layers_) layer->prepare(batch);
  recordings_[size.rows - 1].replay();
  layers_.back()->finish(batch, outputs);
}

}  // namespace collectives::detail
