// The gradients of weights, for layers that split their backward pass and for batches of any length.
#include <cmath>

#include "pipeline/stages.h"

namespace collectives::pipeline::test {
namespace {

using Floats = std::vector<float>;

/// y = tanh(w x), element by element. As the last layer, its loss is half the squared norm of y.
class Scale final : public Layer {
 public:
  static constexpr std::size_t width = 16;

  Scale(const LayerSetup& setup, bool splits) : splits_(splits), kept_(setup.slots) {
    for (std::size_t at = 0; at < width; ++at) {
      weights_[at] = 1.2F + 0.3F * std::sin(static_cast<float>(at + width * setup.index));
    }
  }

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override {
    note('F', context);
    const std::span x = inputs.values<float>(0);
    for (std::size_t at = 0; at < width; ++at) y_[at] = std::tanh(weights_[at] * x[at]);
    if (context.slot) kept_.at(*context.slot) = {{x.begin(), x.end()}, y_};
    outputs.add(y_);
  }

  void backward(const Context& context, const Tensors& output_gradients, Tensors& input_gradients) override {
    Kept& kept = kept_.at(context.slot.value());
    const std::span<float> dy = output_gradients.empty() ? kept.y : output_gradients.values<float>(0);
    for (std::size_t at = 0; at < width; ++at) {
      kept.slope[at] = dy[at] * (1 - kept.y[at] * kept.y[at]);
      dx_[at] = kept.slope[at] * weights_[at];
    }
    input_gradients.add(dx_);
    if (!splits_) accumulate(kept);
    note('B', context);
  }

  bool splits_backward() const override { return splits_; }

  void backward_weights(const Context& context) override {
    accumulate(kept_.at(context.slot.value()));
    note('W', context);
  }

  Floats gradients = Floats(width);
  /// As they were at the end of each call with is_last_backward.
  std::vector<Floats> finished;
  /// Such as "F0 B0 W0! ", where the mark is is_last_backward.
  std::string calls;

 private:
  struct Kept {
    Floats x;
    Floats y;
    Floats slope = Floats(width);
  };

  [[gnu::noinline]] void accumulate(const Kept& kept) {
    for (std::size_t at = 0; at < width; ++at) gradients[at] += kept.slope[at] * kept.x[at];
  }
  void note(char pass, const Context& context) {
    calls += pass + std::to_string(context.micro_batch) + (context.is_last_backward ? "! " : " ");
    if (context.is_last_backward) finished.push_back(gradients);
  }

  bool splits_;
  std::vector<Kept> kept_;
  Floats weights_ = Floats(width);
  Floats y_ = Floats(width);
  Floats dx_ = Floats(width);
};

struct ScaleModel {
  ScaleModel(int depth, const std::function<bool(int)>& splits) {
    const auto make = [this, splits](const LayerSetup& setup) {
      auto layer = std::make_unique<Scale>(setup, splits(setup.index));
      built[setup.index] = layer.get();
      return layer;
    };
    layers.assign(depth, {"scale", make});
  }

  std::vector<LayerSpec> layers;
  std::map<int, Scale*> built;
};

struct ScaleBatch {
  explicit ScaleBatch(int length) : values(length, Floats(Scale::width)) {
    for (int angle = length; Floats & x : values) {
      for (float& value : x) value = std::sin(static_cast<float>(++angle));
      work.emplace_back().inputs.add(x);
    }
  }

  std::vector<Floats> values;
  std::vector<MicroBatch> work;
};

/// Each layer's gradients in one process, with no pipeline and no layer that splits.
std::vector<Floats> gradients_alone(int depth, const ScaleBatch& batch) {
  std::vector<Scale> network;
  network.reserve(depth);
  for (int index = 0; index < depth; ++index)
    network.emplace_back(LayerSetup{.index = index, .slots = 1}, false);
  for (const MicroBatch& work : batch.work) {
    const Context context{.parameters = work.parameters, .slot = 0};
    Tensors flowing = work.inputs;
    for (Scale& layer : network) layer.forward(context, std::exchange(flowing, {}), flowing);
    flowing.clear();
    for (int index = depth - 1; index >= 0; --index)
      network[index].backward(context, std::exchange(flowing, {}), flowing);
  }
  std::vector<Floats> gradients(depth);
  std::ranges::transform(network, gradients.begin(), &Scale::gradients);
  return gradients;
}

void train_every_way(GroupCoordinator& world) {
  constexpr int depth = 12;
  for (const int planned : {2, 2 * world.size()}) {
    for (const Plan& plan : every_schedule(depth, world.size(), planned)) {
      if (plan.schedule == Schedule::forward_only) continue;
      // Layers 4, 5, 6 and 11 are recomputed fully, so some of those split and some do not.
      ScaleModel model(depth, [](int index) { return index % 3 != 0; });
      Pipeline pipeline(world, model.layers, plan);
      for (const int length : {planned, 1, 4 * planned + 1, planned - 1, planned}) {
        const ScaleBatch batch(length);
        pipeline.run(world.is_first_rank() ? std::span(batch.work) : std::span<const MicroBatch>());
        const std::vector<Floats> expected = gradients_alone(depth, batch);
        for (const auto& [index, layer] : model.built) {
          SCOPED_TRACE(to_json(plan) + std::to_string(length) + " micro-batches, layer " +
                       std::to_string(index));
          EXPECT_TRUE(std::exchange(layer->gradients, Floats(Scale::width)) == expected[index]);
          EXPECT_TRUE(std::exchange(layer->finished, {}) == std::vector(1, expected[index])) << layer->calls;
          EXPECT_TRUE(std::exchange(layer->calls, {}).ends_with("! "));
        }
      }
    }
  }
}

TEST(Training, GivesOneProcesssGradientsAndSaysWhenTheyAreComplete) {
  for (const int stages : {1, 2, 4}) on_stages(stages, train_every_way);
}

TEST(Training, PutsOffTheWeightsOnlyUnderZeroBubbleAndWithoutFullRecompute) {
  on_stages(2, [](GroupCoordinator& world) {
    const auto calls_under = [&](Schedule schedule) {
      ScaleModel model(4, [](int index) { return index != 3; });
      Pipeline pipeline(world, model.layers, {{{1}, {3}}, schedule, 3, {{}, {}, Recompute::full, {}}});
      pipeline.run(ScaleBatch(3).work);
      std::vector<std::string> calls;
      calls.reserve(model.built.size());
      for (const auto& [index, layer] : model.built) calls.push_back(layer->calls);
      return calls;
    };
    std::vector<std::string> expected = {"F0 B0 W0 F1 B1 W1 F2 B2 W2! ",
                                         "F0 F0 B0 W0 F1 F1 B1 W1 F2 F2 B2 W2! ", "F0 B0 F1 B1 F2 B2! "};
    if (world.is_first_rank()) expected = {"F0 F1 B0 W0 F2 B1 W1 B2 W2! "};
    EXPECT_EQ(calls_under(Schedule::one_f_one_b), expected);
    if (world.is_last_rank()) expected[0] = "F0 B0 F1 B1 W0 F2 B2 W1 W2! ";
    EXPECT_EQ(calls_under(Schedule::zero_bubble), expected);
  });
}

TEST(Training, NamesALayerThatSplitsAndLacksTheWeightsPass) {
  struct Forgetful final : Layer {
    void forward(const Context& /*context*/, const Tensors& /*inputs*/, Tensors& /*outputs*/) override {}
    void backward(const Context& /*context*/, const Tensors& /*gradients*/, Tensors& /*given*/) override {}
    bool splits_backward() const override { return true; }
  };
  on_stages(1, [](GroupCoordinator& world) {
    const auto make = [](const LayerSetup&) { return std::make_unique<Forgetful>(); };
    Pipeline pipeline(world, {{"mlp", make}}, {{{1}}, Schedule::zero_bubble});
    expect_failure(ErrorCode::aborted,
                   "backward_weights pass of layer 0 (\"mlp\"): the layer's splits_backward()",
                   [&] { pipeline.run(std::vector<MicroBatch>(1)); });
  });
}

TEST(Training, NamesAStageThatDisagreesOnTheLengthOfTheBatch) {
  on_stages(3, [](GroupCoordinator& world) {
    for (const int culprit : {1, 2}) {
      ScaleModel model(3, [](int) { return true; });
      Pipeline pipeline(*world.split_group({{0, 1, 2}}), model.layers,
                        {split_evenly(3, 3), Schedule::zero_bubble, 4});
      const auto run = [&](int length, int culprits_length) {
        pipeline.run(ScaleBatch(world.rank() == culprit ? culprits_length : length).work);
      };
      run(4, 1);
      run(5, 0);
      run(5, 5);
      const std::string text = "4 micro-batches on stage " + std::to_string(culprit) + ", but 5 on stage 0";
      const Error error = expect_failure(ErrorCode::contract_violation, text, [&] { run(5, 4); });
      EXPECT_TRUE(error.culprits() == std::vector{culprit}) << error.what();
    }
  });
}

}  // namespace
}  // namespace collectives::pipeline::test
