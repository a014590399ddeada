// Data-parallel training that goes on when ranks are lost. One rank kills itself: rank 0 in step 40, unless
// the arguments name another rank and step.
//
//   collectives run -n 4 --keep-going -- build/bin/example_elastic_training 2 100
#include <collectives/collectives.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <iostream>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int steps = 200;
constexpr int batch_size = 16;
constexpr float learning_rate = 0.1F;

using Weights = std::array<float, 4>;

/// The linear function that the model is to learn.
constexpr Weights truth = {2.0F, -3.0F, 0.5F, 1.0F};

struct Replica {
  Weights weights{};
  int step = 0;
};

/// Of the squared error, on a batch that is this rank's alone.
Weights gradient_at(const Weights& weights, std::mt19937& data) {
  std::normal_distribution<float> normal;
  Weights gradient{};
  for (int sample = 0; sample < batch_size; ++sample) {
    Weights input{};
    float error = 0;
    for (std::size_t i = 0; i < input.size(); ++i) {
      input[i] = normal(data);
      error += (weights[i] - truth[i]) * input[i];
    }
    for (std::size_t i = 0; i < input.size(); ++i) gradient[i] += error * input[i] / batch_size;
  }
  return gradient;
}

class Trainer {
 public:
  Trainer(int doomed_rank, int fatal_step) : fatal_step_(group_.rank() == doomed_rank ? fatal_step : -1) {}

  /// Returns whether all replicas ended with the same, right weights.
  bool run() {
    while (true) {
      try {
        if (!progress_.empty()) catch_up();
        while (replica_.step < steps) take_step();
        return check();
      } catch (const collectives::Error& error) {
        const collectives::ErrorCode code = error.code();
        if (code != collectives::ErrorCode::peer_lost && code != collectives::ErrorCode::timeout) throw;
        shrink(error);
      }
    }
  }

 private:
  void take_step() {
    Weights gradient = gradient_at(replica_.weights, data_);
    if (replica_.step == fatal_step_) (void)std::raise(SIGKILL);
    // The output of a failed call is undefined, so the replica changes only after the call has returned.
    group_.all_reduce(gradient, collectives::ReduceOp::avg);
    for (std::size_t i = 0; i < gradient.size(); ++i) replica_.weights[i] -= learning_rate * gradient[i];
    ++replica_.step;
  }

  void shrink(const collectives::Error& error) {
    group_ = group_.shrink();
    if (group_.is_first_rank()) std::cerr << error.what() << '\n';
    for (int rank = 0; rank < group_.size(); ++rank) {
      std::vector<std::uint64_t>& counts = progress_[group_.ranks()[rank]];
      counts.insert(counts.begin(), group_.shrink_report().completed_calls[rank]);
    }
  }

  /// The last all_reduce may have finished on only some survivors. All copy the one that got furthest.
  void catch_up() {
    const std::vector<int>& ranks = group_.ranks();
    const auto furthest = std::ranges::max_element(ranks, {}, [this](int rank) { return progress_[rank]; });
    const auto root = static_cast<int>(furthest - ranks.begin());
    Replica copy = replica_;
    group_.broadcast(collectives::Buffer(&copy, sizeof copy, collectives::DataType::uint8), root);
    replica_ = copy;
    if (group_.is_first_rank())
      std::cout << group_.size() << " ranks go on from step " << replica_.step << '\n';
  }

  bool check() {
    std::vector<float> all(truth.size() * static_cast<std::size_t>(group_.size()));
    group_.all_gather(replica_.weights, all);
    bool identical = true;
    bool right = true;
    for (std::size_t i = 0; i < all.size(); ++i) {
      identical = identical && all[i] == replica_.weights[i % truth.size()];
      right = right && std::abs(all[i] - truth[i % truth.size()]) < 1e-3F;
    }
    if (group_.is_first_rank()) {
      std::cout << "after " << steps << " steps the weights are " << (right ? "right" : "wrong") << ", and "
                << (identical ? "identical" : "different") << " on " << group_.size() << " ranks\n";
    }
    return identical && right;
  }

  collectives::GroupCoordinator group_ = collectives::init();
  std::mt19937 data_{static_cast<std::mt19937::result_type>(group_.rank())};
  int fatal_step_;
  Replica replica_;
  /// By world rank: how many calls it finished in each failed group, latest first. The earlier counts
  /// decide when a second rank is lost before anyone has caught up.
  std::map<int, std::vector<std::uint64_t>> progress_;
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto is_number = [](const std::string& text) {
    return !text.empty() && text.size() < 10 && text.find_first_not_of("0123456789") == std::string::npos;
  };
  if (!arguments.empty() && (arguments.size() != 2 || !std::ranges::all_of(arguments, is_number))) {
    std::cerr << "usage: example_elastic_training [RANK_THAT_DIES STEP]\n";
    return 2;
  }
  try {
    Trainer trainer =
        arguments.empty() ? Trainer(0, 40) : Trainer(std::stoi(arguments[0]), std::stoi(arguments[1]));
    return trainer.run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
