#include "models/llama_stage.h"

#include "models/together.h"

namespace collectives::detail {

LlamaStage::LlamaStage(GroupCoordinator& group, const LlamaFiles& model, const compute::ComputeDevice& device,
                       const StageSettings& settings)
    : group_(group), model_(model), settings_(settings) {
  fail_together(group, [&](Progress&) { workspace_.emplace(device, model.config, settings.limits); });
}

// A factory could load its layer too, but the pipeline would not see that a slow one is making progress.
void LlamaStage::load(const pipeline::Plan& plan) {
  fail_together(group_, [&](Progress& progress) {
    const std::vector<int> own = pipeline::layers_of_stage(describe_layers(), plan, group_.rank());
    plan_ = plan;
    layers_.clear();
    std::erase_if(loaded_,
                  [&](const auto& held) { return held.first < own.front() || held.first > own.back(); });
    for (const int index : own) {
      std::unique_ptr<LlamaLayer>& layer = loaded_[index];
      if (!layer) layer = make_layer(index, progress);
      layers_.push_back(layer.get());
    }
  });
}

pipeline::Pipeline& LlamaStage::start(bool records) {
  compute::ComputeDevice& device = workspace_->device;
  pipeline::PipelineOptions options{.device = device.device()};
  if (device.device().is_cuda()) options.stream = device.stream();
  options.around_forward = [this](auto&... arguments) { forward(arguments...); };
  pipeline_.emplace(group_, describe_layers(), plan_, options);

  fail_together(group_, [&](Progress&) {
    for (std::size_t rows = 1; records && rows <= settings_.limits.output_rows; ++rows) {
      recordings_.push_back(device.record([this, rows] {
        for (LlamaLayer* layer : layers_) layer->compute({rows, rows});
      }));
    }
    device.synchronize();
  });
  return *pipeline_;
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
  workspace_->begin(batch, inputs);
  if (size.output_rows < size.rows || size.rows > recordings_.size()) {
    run(inputs, outputs);
    return;
  }
  for (LlamaLayer* layer : layers_) layer->prepare(batch);
  recordings_[size.rows - 1].replay();
  layers_.back()->finish(batch, outputs);
}

}  // namespace collectives::detail
