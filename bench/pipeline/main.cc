// pipeline_bench: times 1F1B and zero-bubble steps in turn on two stages, beside what the planner predicts.
#include <collectives/collectives.h>
#include <collectives/pipeline.h>
#include <collectives/planner.h>

#include <cmath>
#include <utility>

#include "base/clock.h"
#include "launch/launch.h"
#include "launch/program.h"
#include "linear.h"

namespace collectives::bench {
namespace {

using namespace pipeline;

constexpr std::string_view usage = R"(Usage: pipeline_bench [options]
  --micro-batches N  in a step (default 4)
  --layers N         on each of the two stages (default 4)
  --rounds N         of one step under each schedule (default 40)
)";

constexpr int stages = 2;
constexpr int warm_up_rounds = 2;

struct Options {
  int micro_batches = 4;
  int layers = 4;
  int rounds = 40;
  bool is_rank = false;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

/// This rank's stage under one schedule, and what its steps took.
class Trial {
 public:
  Trial(const GroupCoordinator& world, const Options& options, Schedule schedule)
      : world_(world),
        plan_{split_evenly(stages * options.layers, stages), schedule, options.micro_batches},
        pipeline_(world, specs(stages * options.layers), plan_) {}

  void step(std::span<const MicroBatch> batch, bool counts) {
    for (Linear* layer : layers_) layer->times = {};
    world_.barrier();
    const auto start = detail::Clock::now();
    pipeline_.run(batch);
    if (!counts) return;
    step_times_.push_back(std::chrono::duration<double, std::milli>(detail::Clock::now() - start).count());
    for (std::size_t pass = 0; pass < pass_times_.size(); ++pass) {
      double sum = 0;
      for (const Linear* layer : layers_) sum += layer->times[pass];
      pass_times_[pass].push_back(sum / plan_.micro_batches / static_cast<double>(layers_.size()));
    }
  }

  /// A collective. The layers of a stage count as alike.
  LayerCosts gather_costs() {
    std::array<double, 3> own{};
    std::ranges::transform(pass_times_, own.begin(), median);
    std::vector<double> all(stages * own.size());
    world_.all_gather(own, all);
    LayerCosts costs;
    for (int stage = 0; stage < stages; ++stage) {
      const std::span times = std::span(all).subspan(stage * own.size());
      const double backward = times[Linear::inputs_pass] + times[Linear::weights_pass];
      costs.layers.push_back({.count = plan_.layers[stage][0],
                              .forward_time = times[Linear::forward_pass],
                              .backward_time = backward,
                              .output_bytes = Linear::rows * Linear::width * sizeof(float),
                              .backward_weights_share = times[Linear::weights_pass] / backward});
    }
    return costs;
  }

  bool has_gradients_of(const Trial& other) const {
    return std::ranges::equal(layers_, other.layers_, {}, &Linear::gradients, &Linear::gradients);
  }
  double measured() const { return median(step_times_); }
  double predicted(const LayerCosts& costs) const { return simulate(costs, plan_).step_time; }

 private:
  std::vector<LayerSpec> specs(int count) {
    const auto make = [this](const LayerSetup& setup) {
      auto layer = std::make_unique<Linear>(setup);
      layers_.push_back(layer.get());
      return layer;
    };
    return std::vector<LayerSpec>(count, {"linear", make});
  }

  GroupCoordinator world_;
  Plan plan_;
  std::vector<Linear*> layers_;
  Pipeline pipeline_;
  std::vector<double> step_times_;
  /// By Linear::Pass and then by step, for one layer and one micro-batch.
  std::array<std::vector<double>, 3> pass_times_;
};

void report(const Options& options, const LayerCosts& costs, const Trial& plain, const Trial& zero_bubble) {
  fmt::print("{} stages of {} layers, {} micro-batches, medians of {} steps\n", stages, options.layers,
             options.micro_batches, options.rounds);
  for (int stage = 0; const LayerCost& layer : costs.layers) {
    fmt::print(
        "A layer of stage {} under 1f1b: forward {:.3f} ms, backward {:.3f} ms, {:.1f}% of it for weights\n",
        stage++, layer.forward_time, layer.backward_time.value_or(0), 100 * layer.backward_weights_share);
  }
  fmt::print("\n{:<16}{:>10}{:>11}{:>12}\n", "", "measured", "predicted", "difference");
  const auto row = [](std::string_view name, double measured, double predicted) {
    fmt::print("{:<16}{:>10.3f}{:>11.3f}{:>+11.1f}%\n", name, measured, predicted,
               100 * (measured / predicted - 1));
  };
  row("1f1b, ms", plain.measured(), plain.predicted(costs));
  row("zero-bubble, ms", zero_bubble.measured(), zero_bubble.predicted(costs));
  row("gain", plain.measured() / zero_bubble.measured(),
      plain.predicted(costs) / zero_bubble.predicted(costs));
}

void measure(const Options& options) {
  GroupCoordinator world = init({.device = Device::cpu()});
  Trial plain(world, options, Schedule::one_f_one_b);
  Trial zero_bubble(world, options, Schedule::zero_bubble);
  std::vector<std::vector<float>> inputs(options.micro_batches,
                                         std::vector<float>(Linear::rows * Linear::width));
  std::vector<MicroBatch> batch;
  for (float angle = 0; std::vector<float> & values : inputs) {
    for (float& value : values) value = std::sin(++angle);
    batch.emplace_back().inputs.add(values);
  }
  for (int round = -warm_up_rounds; round < options.rounds; ++round) {
    plain.step(batch, round >= 0);
    zero_bubble.step(batch, round >= 0);
  }
  if (!zero_bubble.has_gradients_of(plain)) throw std::runtime_error("the schedules' gradients differ");
  // Both predictions rest on the 1F1B steps alone, as they would for someone who considers changing over.
  const LayerCosts costs = plain.gather_costs();
  if (world.is_first_rank()) report(options, costs, plain, zero_bubble);
}

bool run(detail::Flags& flags) {
  Options options;
  while (flags.next()) {
    if (flags.is("--micro-batches")) {
      options.micro_batches = static_cast<int>(flags.number(1, 256));
    } else if (flags.is("--layers")) {
      options.layers = static_cast<int>(flags.number(1, 256));
    } else if (flags.is("--rounds")) {
      options.rounds = static_cast<int>(flags.number(1, 100'000));
    } else if (flags.is("--as-rank")) {
      options.is_rank = true;
    } else {
      flags.refuse();
    }
  }
  if (options.is_rank) {
    measure(options);
    return true;
  }
  detail::JobSpec job{.command = {detail::this_program(), "--as-rank"}, .ranks = stages};
  job.command.insert(job.command.end(), flags.words().begin(), flags.words().end());
  const detail::JobResult result = detail::run_job(job);
  if (!result.succeeded()) throw std::runtime_error(result.failure);
  return true;
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("pipeline_bench", bench::usage, argc, argv, bench::run);
}
