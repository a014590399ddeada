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
#include <numeric>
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

/// y = x + tanh(W x), for each row. Its gradients go to the other replica as soon as a step has completed
/// them.
class Dense final : public Layer {
 public:
  Dense(const LayerSetup& setup, GradientBuckets& buckets)
      : weights(random_values(width * width, setup.index)), buckets_(buckets), kept_(setup.slots) {}

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override {
    const std::span x = inputs.values<float>(0);
    Kept& kept = kept_[*context.slot];
    kept.x.assign(x.begin(), x.end());
    kept.slope.resize(x.size());
    for (std::size_t at = 0; at < x.size(); ++at) {
      const float* row = &weights[at % width * width];
      const float tanh = std::tanh(std::inner_product(row, row + width, &kept.x[at / width * width], 0.0F));
      kept.slope[at] = 1 - tanh * tanh;
      x[at] += tanh;
    }
    outputs.add(inputs[0]);
  }

  void backward(const Context& context, const Tensors& output_gradients, Tensors& input_gradients) override {
    const std::span dy = output_gradients.values<float>(0);
    std::vector<float>& slope = kept_[*context.slot].slope;
    dx_.assign(dy.begin(), dy.end());
    for (std::size_t at = 0; at < dy.size(); ++at) {
      slope[at] *= dy[at];
      for (int i = 0; i < width; ++i)
        dx_[at / width * width + i] += slope[at] * weights[at % width * width + i];
    }
    input_gradients.add(dx_, output_gradients[0].shape);
  }

  bool splits_backward() const override { return true; }
  void backward_weights(const Context& context) override {
    const auto& [x, slope] = kept_[*context.slot];
    for (std::size_t at = 0; at < x.size(); ++at) {
      for (int i = 0; i < width; ++i)
        gradients[at % width * width + i] += slope[at] * x[at / width * width + i];
    }
    if (context.is_last_backward) buckets_.mark_ready(gradients);
  }

  void update() {
    for (int i = 0; i < width * width; ++i) weights[i] -= 0.004F * std::exchange(gradients[i], 0);
  }

  std::vector<float> weights;
  std::vector<float> gradients = std::vector<float>(width * width);

 private:
  struct Kept {
    std::vector<float> x;
    std::vector<float> slope;
  };

  GradientBuckets& buckets_;
  std::vector<Kept> kept_;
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
    errors_[*context.slot].assign(y.begin(), y.end());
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

/// This rank's layers. The constructor is a collective of both groups.
struct Stage {
  Stage(const GroupCoordinator& stages, const GroupCoordinator& copies)
      : pipeline(stages, specs(), {split_evenly(depth, stages.size()), Schedule::zero_bubble, micro_batches}),
        buckets(copies, gradients) {}

  std::vector<LayerSpec> specs() {
    const auto make_dense = [this](const LayerSetup& setup) {
      auto layer = std::make_unique<Dense>(setup, buckets);
      layers[setup.index] = layer.get();
      gradients.emplace_back(layer->gradients);
      state.push_back({std::to_string(setup.index), layer->weights});
      return layer;
    };
    std::vector<LayerSpec> all(depth, {"dense", make_dense});
    all.push_back(
        {"loss", [](const LayerSetup& setup) { return std::make_unique<Loss>(setup); }, LayerKind::tail});
    return all;
  }

  /// Adds a replica's gradients to the layers', and then those of the other replicas.
  void run(std::uint64_t step, int replica) {
    pipeline.run(Data(step, replica).batch, step);
    buckets.wait();
  }

  std::map<int, Dense*> layers;
  std::vector<Buffer> gradients;
  std::vector<checkpoint::NamedBuffer> state;
  Pipeline pipeline;
  GradientBuckets buckets;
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

/// Each rank trains both replicas again, alone and undisturbed.
bool check(GroupCoordinator& world, const Stage& stage) {
  const GroupCoordinator self = world.new_group({world.rank()}, std::to_string(world.rank()));
  std::array<Stage, replicas> alone{Stage(self, self), Stage(self, self)};
  for (std::uint64_t step = 0; step < steps; ++step) {
    for (int replica = 0; replica < replicas; ++replica) alone[replica].run(step, replica);
    for (const auto& [index, first] : alone[0].layers) {
      Dense& second = *alone[1].layers[index];
      for (int i = 0; i < width * width; ++i)
        second.gradients[i] = first->gradients[i] += second.gradients[i];
      first->update();
      second.update();
    }
  }
  std::array<int, 1> differences{};
  for (const auto& [index, layer] : stage.layers)
    differences[0] += layer->weights != alone[0].layers[index]->weights ? 1 : 0;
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
  Stage stage(mesh.group("pp"), mesh.group("dp"));
  std::uint64_t step = 0;
  if (const auto restored = checkpoints.restore(world)) {
    step = restored->own.version();
    for (const auto& [index, layer] : stage.layers)
      restored->own.copy_to(std::to_string(index), layer->weights);
  }

  const std::optional<std::uint64_t> fatal_step = chaos.fatal_step(world, step);
  while (step < steps) {
    stage.run(step, mesh.coordinate("dp"));
    if (step == fatal_step) (void)std::raise(SIGKILL);
    for (const auto& [index, layer] : stage.layers) layer->update();
    if (++step % 4 == 0) checkpoints.save_in_background(step, stage.state);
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
