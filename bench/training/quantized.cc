#include <fmt/core.h>

#include <cmath>
#include <random>

#include "modes.h"

namespace collectives::bench {

void time_quantized(GroupCoordinator& world, int rounds) {
  for (const std::size_t mebibytes : {1, 4, 16}) {
    std::mt19937 random(world.rank());
    std::normal_distribution<float> normal;
    std::vector<float> in((mebibytes << 20) / sizeof(float));
    std::ranges::generate(in, [&] { return normal(random); });
    std::vector<float> exact(in.size());
    std::vector<float> quantized(in.size());
    // A shaped link lets a burst through at once, so each turn has several calls.
    constexpr int calls = 4;
    const auto reduce_to = [&](std::vector<float>& out, bool quantize) {
      for (int call = 0; call < calls; ++call)
        world.all_reduce(in, out, ReduceOp::sum, {.quantize = quantize});
    };
    const std::vector<double> seconds =
        time_in_turn(world, rounds, {[&] { reduce_to(exact, false); }, [&] { reduce_to(quantized, true); }});
    double squared_error = 0;
    double squared_sum = 0;
    for (std::size_t at = 0; at < in.size(); ++at) {
      squared_error += std::pow(quantized[at] - exact[at], 2);
      squared_sum += std::pow(exact[at], 2);
    }
    const double error = std::sqrt(squared_error / squared_sum);
    if (!(error < 0.05)) throw std::runtime_error("the quantized sum is wrong");
    if (!world.is_first_rank()) continue;
    fmt::print(
        "{:3} MiB: float32 {:7.2f} ms, quantized {:7.2f} ms, {:.2f} times as fast, relative RMS error "
        "{:.2f}%\n",
        mebibytes, seconds[0] / calls * 1e3, seconds[1] / calls * 1e3, seconds[0] / seconds[1], error * 100);
  }
}

}  // namespace collectives::bench
