#include "models/llama_stage.h"

#include "models/together.h"

namespace collectives::detail {

LlamaStage::LlamaStage(GroupCoordinator& group, const LlamaFiles& model, const compute::ComputeDevice& device,
                       const pipeline::Plan& plan, const StageSettings& settings, bool records) {
  fail_together(group, [&] { workspace_.emplace(device, model.config, settings.limits); });
  pipeline::PipelineOptions options{.device = device.device()};
  if (device.device().is_cuda()) options.stream = device.stream();
  options.around_forward = [this](auto&... arguments) { forward(arguments...); };
  pipeline_.emplace(group, describe_layers(model, settings), plan, options);

  fail_together(group, [&] {
    for (std::size_t rows = 1; records && rows <= settings.limits.output_rows; ++rows) {
      recordings_.push_back(workspace_->device.record([this, rows] {
        for (LlamaLayer* layer : layers_) layer->compute({rows, rows});
      }));
    }
    workspace_->device.synchronize();
  });
}

std::vector<pipeline::LayerSpec> LlamaStage::describe_layers(const LlamaFiles& model,
                                                             const StageSettings& settings) {
  using pipeline::LayerKind;
  std::vector<pipeline::LayerSpec> specs;
  const auto add = [&](const char* name, LayerKind kind, const auto& make) {
    const auto make_and_keep = [this, make](const pipeline::LayerSetup&) -> std::unique_ptr<pipeline::Layer> {
      std::unique_ptr<LlamaLayer> layer = make();
      layers_.push_back(layer.get());
      return layer;
    };
    specs.push_back({name, make_and_keep, kind});
  };
  add("embedding", LayerKind::head, [&] { return make_embedding_layer(*workspace_, model.embedding); });
  for (const StoredDecoder& stored : model.decoders) {
    add("decoder", LayerKind::body, [&] { return make_decoder_layer(*workspace_, stored); });
  }
  add("output", LayerKind::tail,
      [&] { return make_output_layer(*workspace_, model, settings.sampling, settings.returns_logits); });
  return specs;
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
