#pragma once

#include <collectives/collectives.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace collectives::bench {

/// These throw if a result is wrong.
void time_tokens(GroupCoordinator& world, int rounds);
void time_quantized(GroupCoordinator& world, int rounds);

/// Runs each of `steps` in turn, that many times after a warm-up. Gives the median seconds of each, where a
/// round takes as long as its slowest rank.
inline std::vector<double> time_in_turn(GroupCoordinator& world, int rounds,
                                        const std::vector<std::function<void()>>& steps) {
  std::vector<std::vector<double>> seconds(steps.size(), std::vector<double>(rounds));
  for (int round = -2; round < rounds; ++round) {
    for (std::size_t step = 0; step < steps.size(); ++step) {
      world.barrier();
      const auto start = std::chrono::steady_clock::now();
      steps[step]();
      seconds[step][std::max(round, 0)] =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& of_step : seconds) {
    world.all_reduce(of_step, ReduceOp::max);
    std::ranges::sort(of_step);
    medians.push_back(of_step[of_step.size() / 2]);
  }
  return medians;
}

}  // namespace collectives::bench
