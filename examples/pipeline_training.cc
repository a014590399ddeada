// Trains a small network across the ranks under each training schedule, with and without recompute, and
// compares every step's gradients with those of one process.
//
//   collectives run -n 3 -- example_pipeline_training
#include <collectives/collectives.h>
#include <collectives/pipeline.h>

#include <cmath>
#include <iostream>
#include <random>

namespace {

using namespace collectives::pipeline;

constexpr int width = 8;
constexpr int depth = 12;
constexpr int micro_batches = 6;
constexpr int steps = 20;

std::vector<float> random_values(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> values(-0.3F, 0.3F);
  std::vector<float> made(count);
  for (float& value : made) value = values(generator);
  return made;
}

/// y = x + tanh(W x), for each row.
class Dense final : public Layer {
 public:
  explicit Dense(const LayerSetup& setup)
      : weights_(random_values(width * width, setup.index)), kept_(setup.slots) {}

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override {
    const std::span x = inputs.values<float>(0);
    Kept& state = context.slot ? kept_[*context.slot] : scratch_;
    state.x.assign(x.begin(), x.end());
    state.tanh.resize(x.size());
    for (std::size_t at = 0; at < x.size(); ++at) {
      float sum = 0;
      for (int i = 0; i < width; ++i)
        sum += weights_[at % width * width + i] * state.x[at / width * width + i];
      state.tanh[at] = std::tanh(sum);
      x[at] += state.tanh[at];
    }
    outputs.add(inputs[0]);
  }

  void backward(const Context& context, const Tensors& output_gradients, Tensors& input_gradients) override {
    const std::span dy = output_gradients.values<float>(0);
    const Kept& state = kept_[*context.slot];
    dx_.assign(dy.begin(), dy.end());
    for (std::size_t at = 0; at < dy.size(); ++at) {
      const float slope = dy[at] * (1 - state.tanh[at] * state.tanh[at]);
      for (int i = 0; i < width; ++i) {
        gradients[at % width * width + i] += slope * state.x[at / width * width + i];
        dx_[at / width * width + i] += slope * weights_[at % width * width + i];
      }
    }
    input_gradients.add(dx_, output_gradients[0].shape);
  }

  void update() {
    for (int i = 0; i < width * width; ++i) weights_[i] -= 0.01F * std::exchange(gradients[i], 0);
  }

  std::vector<float> gradients = std::vector<float>(width * width);

 private:
  struct Kept {
    std::vector<float> x;
    std::vector<float> tanh;
  };

  std::vector<float> weights_;
  std::vector<Kept> kept_;
  Kept scratch_;
  std::vector<float> dx_;
};

/// Half the squared distance from the targets, which come as the micro-batch's parameter.
class Loss final : public Layer {
 public:
  explicit Loss(const LayerSetup& setup) : errors_(setup.slots) {}

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override {
    const std::span y = inputs.values<float>(0);
    const std::span targets = context.parameters.values<float>(0);
    loss_ = {0};
    for (std::size_t at = 0; at < y.size(); ++at) {
      y[at] -= targets[at];
      loss_[0] += y[at] * y[at] / 2;
    }
    if (context.slot) errors_[*context.slot].assign(y.begin(), y.end());
    outputs.add(loss_);
  }

  void backward(const Context& context, const Tensors& /*nothing*/, Tensors& input_gradients) override {
    dy_ = errors_[*context.slot];
    input_gradients.add(dy_, {std::ssize(dy_) / width, width});
  }

 private:
  std::vector<std::vector<float>> errors_;
  std::array<float, 1> loss_{};
  std::vector<float> dy_;
};

/// The micro-batches have different numbers of rows.
struct Data {
  Data() {
    for (int number = 0; number < micro_batches; ++number) {
      const int rows = 1 + number % 3;
      x[number] = random_values(rows * width, 100 + number);
      targets[number] = random_values(rows * width, 200 + number);
      batch[number].inputs.add(x[number], {rows, width});
      batch[number].parameters.add(targets[number]);
    }
  }

  std::array<std::vector<float>, micro_batches> x;
  std::array<std::vector<float>, micro_batches> targets;
  std::array<MicroBatch, micro_batches> batch;
};

/// One process's forward and backward passes, without a pipeline.
void run_alone(std::vector<Dense>& network, const Data& data) {
  Loss loss({.slots = 1});
  for (const MicroBatch& work : data.batch) {
    const Context context{.parameters = work.parameters, .slot = 0};
    Tensors flowing = work.inputs;
    const auto through = [&](Layer& layer, auto pass) {
      (layer.*pass)(context, std::exchange(flowing, {}), flowing);
    };
    for (Dense& layer : network) through(layer, &Layer::forward);
    through(loss, &Layer::forward);
    through(loss, &Layer::backward);
    for (int index = depth - 1; index >= 0; --index) through(network[index], &Layer::backward);
  }
}

bool train(collectives::GroupCoordinator& world, const Plan& plan) {
  std::vector<Dense*> own(depth);  // null for the other ranks' layers
  const auto make_dense = [&](const LayerSetup& setup) {
    auto layer = std::make_unique<Dense>(setup);
    own[setup.index] = layer.get();
    return layer;
  };
  std::vector<LayerSpec> layers(depth, {"dense", make_dense});
  layers.push_back(
      {"loss", [](const LayerSetup& setup) { return std::make_unique<Loss>(setup); }, LayerKind::tail});
  Pipeline pipeline(world, layers, plan);

  std::vector<Dense> reference;
  reference.reserve(depth);
  for (int index = 0; index < depth; ++index) reference.emplace_back(LayerSetup{.index = index, .slots = 1});

  std::array<int, 1> differences{};
  std::array<float, steps> losses{};
  for (float& loss : losses) {
    for (const Tensors& outputs : pipeline.run(Data().batch)) loss += outputs.values<float>(0)[0];
    run_alone(reference, Data());
    for (int index = 0; index < depth; ++index) {
      if (own[index] != nullptr) {
        differences[0] += own[index]->gradients != reference[index].gradients ? 1 : 0;
        own[index]->update();
      }
      reference[index].update();
    }
  }
  world.all_reduce(differences);
  if (!world.is_first_rank()) return differences[0] == 0;
  std::cout << to_string(plan.schedule) << (plan.recompute.empty() ? "" : " with recompute") << ": loss "
            << losses.front() << " to " << losses.back() << ", " << differences[0] << " gradients differ\n";
  return differences[0] == 0 && losses.back() < losses.front() / 2;
}

}  // namespace

int main() try {
  collectives::GroupCoordinator world = collectives::init({.device = collectives::Device::cpu()});
  std::vector<Recompute> most(depth, Recompute::full);
  for (int index = 2; index < depth; index += 3) most[index] = Recompute::none;

  bool right = true;
  for (const Schedule schedule : {Schedule::gpipe, Schedule::one_f_one_b, Schedule::interleaved}) {
    const auto split = split_evenly(depth, world.size(), schedule == Schedule::interleaved ? 2 : 1);
    right &= train(world, {split, schedule, micro_batches});
    right &= train(world, {split, schedule, micro_batches, most});
  }
  if (right && world.is_first_rank()) std::cout << "every schedule learns, with one process's gradients\n";
  return right ? 0 : 1;
} catch (const collectives::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
