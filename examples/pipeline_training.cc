// Trains two replicas of a pipeline while random ranks are killed, and ends with the bits of one undisturbed
// process. The recovery is in main() and at the top of train(). The arguments are the number of kills and
// their seed.
//
//   collectives run -n 4 --max-replacements 5 -- example_pipeline_training 5 1
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <collectives/pipeline.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <iostream>
#include <map>
#include <random>

namespace {

using namespace collectives;
using namespace collectives::pipeline;

constexpr int width = 8;
constexpr int depth = 12;
constexpr int micro_batches = 6;
constexpr int replicas = 2;
constexpr std::uint64_t steps = 100;

std::vector<float> random_values(std::size_t count, std::uint64_t seed) {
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
      : weights(random_values(width * width, setup.index)), kept_(setup.slots) {}

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override {
    const std::span x = inputs.values<float>(0);
    Kept& state = context.slot ? kept_[*context.slot] : scratch_;
    state.x.assign(x.begin(), x.end());
    state.tanh.resize(x.size());
    for (std::size_t at = 0; at < x.size(); ++at) {
      float sum = 0;
      for (int i = 0; i < width; ++i)
        sum += weights[at % width * width + i] * state.x[at / width * width + i];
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
        dx_[at / width * width + i] += slope * weights[at % width * width + i];
      }
    }
    input_gradients.add(dx_, output_gradients[0].shape);
  }

  void update() {
    for (int i = 0; i < width * width; ++i) weights[i] -= 0.004F * std::exchange(gradients[i], 0);
  }

  std::vector<float> weights;
  std::vector<float> gradients = std::vector<float>(width * width);

 private:
  struct Kept {
    std::vector<float> x;
    std::vector<float> tanh;
  };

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

/// A replica's batch follows from the step, so a step that is repeated gets the same. Its micro-batches have
/// different numbers of rows.
struct Data {
  Data(std::uint64_t step, int replica) {
    for (int number = 0; number < micro_batches; ++number) {
      const int rows = 1 + number % 3;
      x[number] = random_values(rows * width, 100 + (step * replicas + replica) * micro_batches + number);
      for (const float value : x[number]) targets[number].push_back(-value);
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

/// The weights of one process that nothing disturbs.
std::vector<Dense> train_alone() {
  std::vector<Dense> network;
  network.reserve(depth);
  for (int index = 0; index < depth; ++index) network.emplace_back(LayerSetup{.index = index, .slots = 1});
  for (std::uint64_t step = 0; step < steps; ++step) {
    std::vector<Dense> second = network;
    run_alone(network, Data(step, 0));
    run_alone(second, Data(step, 1));
    for (int index = 0; index < depth; ++index) {
      for (int i = 0; i < width * width; ++i) network[index].gradients[i] += second[index].gradients[i];
      network[index].update();
    }
  }
  return network;
}

/// This rank's layers. The constructor is a collective of `stages`.
struct Stage {
  explicit Stage(const GroupCoordinator& stages)
      : pipeline(stages, specs(),
                 {split_evenly(depth, stages.size()), Schedule::one_f_one_b, micro_batches}) {}

  std::vector<LayerSpec> specs() {
    const auto make_dense = [this](const LayerSetup& setup) {
      auto layer = std::make_unique<Dense>(setup);
      layers[setup.index] = layer.get();
      return layer;
    };
    std::vector<LayerSpec> all(depth, {"dense", make_dense});
    all.push_back(
        {"loss", [](const LayerSetup& setup) { return std::make_unique<Loss>(setup); }, LayerKind::tail});
    return all;
  }

  std::vector<checkpoint::NamedBuffer> state() const {
    std::vector<checkpoint::NamedBuffer> buffers;
    buffers.reserve(layers.size());
    for (const auto& [index, layer] : layers) buffers.push_back({std::to_string(index), layer->weights});
    return buffers;
  }

  std::map<int, Dense*> layers;
  Pipeline pipeline;
};

/// Each group that the job has loses a random rank after a random number of steps, until there have been
/// enough kills.
struct Chaos {
  /// The step in which this rank dies, if it does.
  std::optional<std::uint64_t> fatal_step(const GroupCoordinator& world, std::uint64_t first_step) const {
    const int replaced = std::ranges::max(world.ranks()) + 1 - world.size();
    std::mt19937 random(seed * 1000 + replaced);
    const bool is_victim = replaced < kills && std::cmp_equal(random() % world.size(), world.rank());
    return is_victim ? std::optional(first_step + random() % 12) : std::nullopt;
  }

  int kills = 0;
  int seed = 0;
};

bool check(GroupCoordinator& world, const Stage& stage) {
  const std::vector<Dense> alone = train_alone();
  std::array<int, 1> differences{};
  for (const auto& [index, layer] : stage.layers)
    differences[0] += layer->weights != alone[index].weights ? 1 : 0;
  world.all_reduce(differences);
  if (world.is_first_rank()) {
    std::cout << "after " << std::ranges::max(world.ranks()) + 1 - world.size() << " replacements, "
              << differences[0] << " layers differ from an undisturbed run's\n";
  }
  return differences[0] == 0;
}

/// Survivors and newcomers alike make their groups, and go on from the last checkpoint.
bool train(GroupCoordinator& world, checkpoint::Checkpointer& checkpoints, const Chaos& chaos) {
  const ProcessMesh mesh(world, {{"dp", replicas}, {"pp", world.size() / replicas}});
  Stage stage(mesh.group("pp"));
  std::uint64_t step = 0;
  if (const auto restored = checkpoints.restore(world)) {
    step = restored->own.version();
    for (const auto& [index, layer] : stage.layers)
      restored->own.copy_to(std::to_string(index), layer->weights);
  }

  const std::optional<std::uint64_t> fatal_step = chaos.fatal_step(world, step);
  while (step < steps) {
    stage.pipeline.run(Data(step, mesh.coordinate("dp")).batch, step);
    if (step == fatal_step) (void)std::raise(SIGKILL);
    for (const auto& [index, layer] : stage.layers) {
      mesh.group("dp").all_reduce(layer->gradients);
      layer->update();
    }
    if (++step % 4 == 0) checkpoints.save_in_background(step, stage.state());
  }
  checkpoints.wait();
  return check(world, stage);
}

}  // namespace

int main(int argc, char** argv) try {
  const Chaos chaos{argc > 1 ? std::stoi(argv[1]) : 0, argc > 2 ? std::stoi(argv[2]) : 0};
  GroupCoordinator world = init({.device = Device::cpu()});
  checkpoint::Checkpointer checkpoints(world);
  while (true) {
    try {
      return train(world, checkpoints, chaos) ? 0 : 1;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost && error.code() != ErrorCode::timeout) throw;
      world = world.repair();
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
