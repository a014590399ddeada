// Trains with Adam, whose state is sharded over the ranks, twice: undisturbed, and with a rank killed at a
// random moment. The survivors restore its shard from their memory, and end with the same parameters.
//
//   collectives run -n 4 --keep-going -- build/bin/example_sharded_checkpoints
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <iostream>
#include <map>
#include <random>
#include <thread>

namespace {

namespace checkpoint = collectives::checkpoint;

constexpr int steps = 300;
constexpr int steps_between_saves = 10;
constexpr int batch_size = 8;
constexpr int shard_size = 16;

using Floats = std::vector<float>;

/// A run of the parameters with Adam's two moments, and a stream of data. There is one for each rank that the
/// job starts with. Since a shard computes the same wherever it is, the result does not depend on who is
/// left.
struct Shard {
  Floats weights = Floats(shard_size);
  Floats mean = Floats(shard_size);
  Floats variance = Floats(shard_size);

  void update(std::span<const float> gradient, int step) {
    const auto time = static_cast<float>(step + 1);
    for (int i = 0; i < shard_size; ++i) {
      mean[i] = 0.9F * mean[i] + 0.1F * gradient[i];
      variance[i] = 0.99F * variance[i] + 0.01F * gradient[i] * gradient[i];
      const float spread = std::sqrt(variance[i] / (1 - std::pow(0.99F, time)));
      weights[i] -= 0.03F * mean[i] / (1 - std::pow(0.9F, time)) / (spread + 1e-8F);
    }
  }
};

/// The linear function that the model is to learn.
float truth(std::size_t parameter) { return std::sin(static_cast<float>(parameter)); }

/// Of the squared error, on that shard's batch for that step.
void add_gradient(const Floats& weights, int shard, int step, std::span<float> gradient) {
  std::mt19937 data(static_cast<unsigned>(shard * steps + step));
  std::normal_distribution<float> normal;
  Floats input(weights.size());
  for (int sample = 0; sample < batch_size; ++sample) {
    float error = 0;
    for (std::size_t i = 0; i < input.size(); ++i) {
      input[i] = normal(data);
      error += (weights[i] - truth(i)) * input[i];
    }
    for (std::size_t i = 0; i < input.size(); ++i) gradient[i] += error * input[i] / batch_size;
  }
}

class Trainer {
 public:
  explicit Trainer(const collectives::GroupCoordinator& world) : group_(world) { start_afresh(); }

  Floats train() {
    while (step_ < steps) take_step();
    return gather_weights();
  }

  /// This rank is killed soon after `fatal_step` begins, if there is such a step.
  Floats train_with_checkpoints(int fatal_step) {
    checkpoint::Checkpointer checkpoints(group_);
    std::jthread killer;
    for (bool shrunk = false;; shrunk = true) {
      try {
        if (shrunk) restore(checkpoints);
        // A restored step is saved again at once, which protects it against the next loss.
        while (step_ < steps) {
          if (step_ == fatal_step) killer = std::jthread(kill_soon);
          if (step_ % steps_between_saves == 0) save(checkpoints);
          take_step();
        }
        if (killer.joinable()) killer.join();
        checkpoints.wait();
        return gather_weights();
      } catch (const collectives::Error& error) {
        const collectives::ErrorCode code = error.code();
        if (code != collectives::ErrorCode::peer_lost && code != collectives::ErrorCode::timeout) throw;
        group_ = group_.shrink();
        if (group_.is_first_rank()) std::cerr << error.what() << '\n';
      }
    }
  }

  const collectives::GroupCoordinator& group() const { return group_; }

 private:
  static void kill_soon() {
    std::this_thread::sleep_for(std::chrono::microseconds(std::random_device()() % 2000));
    ::kill(::getpid(), SIGKILL);
  }

  void start_afresh() {
    step_ = 0;
    shards_.clear();
    for (int number = group_.rank(); number < shard_count_; number += group_.size()) shards_[number] = {};
  }

  void save(checkpoint::Checkpointer& checkpoints) const {
    std::vector<int> numbers;
    std::vector<checkpoint::NamedBuffer> state;
    for (const auto& [number, shard] : shards_) {
      numbers.push_back(number);
      state.push_back({"weights " + std::to_string(number), shard.weights});
      state.push_back({"mean " + std::to_string(number), shard.mean});
      state.push_back({"variance " + std::to_string(number), shard.variance});
    }
    state.push_back({"shards", numbers});
    checkpoints.save_in_background(static_cast<std::uint64_t>(step_), state);
  }

  void restore(checkpoint::Checkpointer& checkpoints) {
    const auto restored = checkpoints.restore(group_, [this](int lost) { return lost % group_.size(); });
    if (restored) {
      step_ = static_cast<int>(restored->own.version());
      shards_.clear();
      take_over(restored->own);
      for (const auto& [lost, state] : restored->inherited) take_over(state);
    } else {
      start_afresh();
    }
    if (group_.is_first_rank()) std::cout << group_.size() << " ranks go on from step " << step_ << '\n';
  }

  void take_over(const checkpoint::SavedState& state) {
    std::vector<int> numbers(state.at("shards").count());
    state.copy_to("shards", numbers);
    for (const int number : numbers) {
      Shard& shard = shards_[number];
      state.copy_to("weights " + std::to_string(number), shard.weights);
      state.copy_to("mean " + std::to_string(number), shard.mean);
      state.copy_to("variance " + std::to_string(number), shard.variance);
    }
  }

  /// Here and below, each element has one rank's value and the others' zeros, so the sum is exact.
  Floats gather_weights() {
    Floats weights(static_cast<std::size_t>(shard_count_) * shard_size);
    for (const auto& [number, shard] : shards_)
      std::ranges::copy(shard.weights, &weights[number * shard_size]);
    group_.all_reduce(weights);
    return weights;
  }

  void take_step() {
    const Floats weights = gather_weights();
    Floats gradients(weights.size() * shard_count_);
    for (const auto& [number, shard] : shards_) {
      add_gradient(weights, number, step_, std::span(gradients).subspan(number * weights.size()));
    }
    group_.all_reduce(gradients);
    // Added up in the order of the shards, and not of the ranks.
    Floats sum(weights.size());
    for (std::size_t i = 0; i < gradients.size(); ++i) sum[i % sum.size()] += gradients[i];
    for (auto& [number, shard] : shards_) shard.update(std::span(sum).subspan(number * shard_size), step_);
    ++step_;
  }

  collectives::GroupCoordinator group_;
  int shard_count_ = group_.size();
  std::map<int, Shard> shards_;
  int step_ = 0;
};

}  // namespace

int main() {
  try {
    collectives::GroupCoordinator world = collectives::init();
    std::random_device random;
    std::array<int, 2> choice = {static_cast<int>(random() % world.size()),
                                 static_cast<int>(random() % steps)};
    world.broadcast(choice, 0);
    const auto [victim, fatal_step] = choice;

    const Floats undisturbed = Trainer(world).train();
    Trainer trainer(world);
    const Floats weights = trainer.train_with_checkpoints(world.rank() == victim ? fatal_step : -1);
    bool right = true;
    for (std::size_t i = 0; i < weights.size(); ++i) right = right && std::abs(weights[i] - truth(i)) < 0.05F;
    if (trainer.group().is_first_rank()) {
      std::cout << "after " << steps << " steps the parameters are " << (right ? "right" : "wrong")
                << ", and " << (weights == undisturbed ? "identical to" : "different from")
                << " the undisturbed run's\n";
    }
    return right && weights == undisturbed ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
