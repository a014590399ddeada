#include "models/profile.h"

#include <collectives/planner.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/wire.h"
#include "models/memory_use.h"

namespace collectives::detail {
namespace {

using std::chrono::nanoseconds;

/// A smaller predicted gain is within the noise of so short a profile.
constexpr double least_gain = 1.02;
/// Of two stages, neither then holds more than 56% of SmolLM2's weights.
constexpr double most_growth = 1.12;
/// Two cores of one virtual machine have differed by 1.25.
constexpr double much_slower = 1.5;
/// The rest is for workspaces and other programs.
constexpr double usable_share = 0.8;

using Samples = std::array<nanoseconds, profile_passes>;

/// Without the slowest, so that one stall does not decide the split.
nanoseconds typical(Samples samples) {
  std::ranges::sort(samples);
  return std::accumulate(samples.begin(), samples.end() - 1, nanoseconds()) /
         std::ssize(std::span(samples).subspan(1));
}

double in_milliseconds(nanoseconds time) { return std::chrono::duration<double, std::milli>(time).count(); }

nanoseconds measure_latency(GroupCoordinator& group) {
  Samples samples{};
  for (nanoseconds& sample : samples) {
    const TimePoint start = Clock::now();
    group.cpu_group().barrier();
    sample = Clock::now() - start;
  }
  return std::ranges::min(samples);
}

/// Runs all of the stage's layers in each pass. One layer alone would stay in the cache, and seem too quick.
void time_layers(const GroupCoordinator& group, LlamaStage& stage, const PlanGoal& goal,
                 const std::function<TimePoint()>& now, Progress& progress, StageProfile& profile) {
  Workspace& space = stage.workspace();
  const std::size_t rows = space.limits.output_rows;
  const std::vector<std::int32_t> zeros(rows);
  const std::vector<std::int32_t> positions(rows, static_cast<std::int32_t>(goal.position));
  std::vector<std::int32_t> counting(rows);
  std::iota(counting.begin(), counting.end(), 0);
  const BatchView batch{zeros, positions, counting, counting, zeros, zeros};
  // Zeros would make all logits equal, which is the sampler's worst case.
  std::vector<float> hidden(rows * space.config.hidden_size);
  std::ranges::generate(hidden, [angle = 0.F]() mutable { return std::sin(++angle); });
  pipeline::Tensors inputs;
  inputs.add(hidden);

  struct Part {
    std::span<LlamaLayer* const> layers;
    nanoseconds* result;
    compute::Recording recording{};
    Samples samples{};
  };
  const std::span layers(stage.layers());
  const std::size_t first = group.is_first_rank() ? 1 : 0;
  const std::size_t last = group.is_last_rank() ? 1 : 0;
  std::vector<Part> parts = {{layers.first(first), &profile.embedding},
                             {layers.subspan(first, layers.size() - first - last), &profile.decoder},
                             {layers.last(last), &profile.output}};
  std::erase_if(parts, [](const Part& part) { return part.layers.empty(); });
  for (Part& part : parts) {
    part.recording = space.device.record([&part, rows] {
      for (LlamaLayer* layer : part.layers) layer->compute({rows, rows});
    });
  }
  for (std::size_t pass = 0; pass <= profile_passes; ++pass) {
    space.begin(batch, inputs);
    for (Part& part : parts) {
      pipeline::Tensors outputs;
      const TimePoint start = now();
      for (LlamaLayer* layer : part.layers) layer->prepare(batch);
      part.recording.replay();
      part.layers.back()->finish(batch, outputs);
      space.device.synchronize();
      if (pass > 0) part.samples[pass - 1] = now() - start;
      progress.advance();
    }
  }
  nanoseconds usual{};
  for (const Part& part : parts) {
    *part.result = std::max(typical(part.samples) / std::ssize(part.layers), nanoseconds(1));
    usual += *part.result * std::ssize(part.layers);
  }
  for (std::size_t pass = 0; pass < profile_passes; ++pass) {
    nanoseconds taken(1);
    for (const Part& part : parts) taken += part.samples[pass];
    profile.lags[pass] = in_milliseconds(taken) / in_milliseconds(usual) - 1;
  }
}

/// Stages wait for whichever is slower at the moment, so the mean step is longer than that of their mean
/// times.
double mean_step_time(const pipeline::LayerCosts& costs, const pipeline::Plan& plan,
                      const std::vector<pipeline::StageHardware>& stages,
                      std::span<const StageProfile> profiles) {
  double sum = 0;
  for (std::size_t pass = 0; pass < profile_passes; ++pass) {
    std::vector<pipeline::StageHardware> then = stages;
    for (std::size_t stage = 0; stage < then.size(); ++stage)
      then[stage].speed /= 1 + profiles[stage].lags[pass];
    sum += pipeline::simulate(costs, plan, then).step_time;
  }
  return sum / profile_passes;
}

}  // namespace

MeasuredPlan plan_from_profiles(const LlamaFiles& model, const BatchLimits& limits,
                                const pipeline::Plan& current, std::span<const StageProfile> profiles,
                                const PlanGoal& goal) {
  const auto in_mb = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e6; };
  const double quickest = in_milliseconds(std::ranges::min(profiles, {}, &StageProfile::decoder).decoder);
  MeasuredPlan measured{current, {}};
  std::vector<double>& speeds = measured.forecast.speeds;
  const MemoryUse use{model, {model.config, 0, 1}, limits};
  double largest = 0;
  for (std::size_t stage = 0; stage < profiles.size(); ++stage) {
    speeds.push_back(quickest / in_milliseconds(profiles[stage].decoder));
    largest = std::max(largest, in_mb(use.of_stage(current, stage)));
  }
  const bool fills_memory = goal.may_fill_memory != 0 && std::ranges::min(speeds) * much_slower <= 1;

  pipeline::PlanRequest request{.micro_batches = static_cast<int>(goal.lanes)};
  for (std::size_t stage = 0; stage < profiles.size(); ++stage) {
    double limit = in_mb(profiles[stage].room_bytes);
    if (!fills_memory) limit = std::min(limit, most_growth * largest);
    // What it holds now fits, whatever the rounding.
    limit = std::max(limit, in_mb(use.of_stage(current, stage) + 1));
    request.stages.push_back({.speed = speeds[stage],
                              .memory_limit = limit,
                              .link_latency = in_milliseconds(profiles[stage].latency)});
  }
  pipeline::LayerCosts costs;
  costs.layers.push_back({.name = "embedding",
                          .kind = pipeline::LayerKind::head,
                          .forward_time = in_milliseconds(profiles.front().embedding) * speeds.front(),
                          .parameter_memory = 0});
  for (std::size_t layer = 0; layer < model.decoders.size(); ++layer) {
    costs.layers.push_back({.name = fmt::format("decoder {}", layer),
                            .forward_time = quickest,
                            .parameter_memory = in_mb(use.of_decoder(layer))});
  }
  costs.layers.push_back({.name = "output",
                          .kind = pipeline::LayerKind::tail,
                          .forward_time = in_milliseconds(profiles.back().output) * speeds.back(),
                          .parameter_memory = in_mb(matrix_bytes(model.output_head))});

  const pipeline::PlanChoice best = pipeline::choose_plan(costs, request);
  pipeline::Plan running{.layers = current.layers, .micro_batches = request.micro_batches};
  if (best.prediction.step_time * least_gain < pipeline::simulate(costs, running, request.stages).step_time) {
    measured.plan.layers = running.layers = best.plan.layers;
  }
  measured.forecast.step_seconds = mean_step_time(costs, running, request.stages, profiles) / 1000;
  return measured;
}

MeasuredPlan profile_and_plan(GroupCoordinator& group, const LlamaFiles& model, LlamaStage& stage,
                              const pipeline::Plan& current, const PlanGoal& goal,
                              const std::function<TimePoint()>& now) {
  const Workspace& space = stage.workspace();
  const BatchLimits& limits = space.limits;
  const Device device = space.device.device();
  // A GPU's room is its whole memory, of which the layers that it holds are a part.
  const std::size_t held =
      device.is_cuda() ? 0 : MemoryUse{model, space.share, limits}.of_stage(current, group.rank());
  StageProfile own{.latency = group.size() == 1 ? nanoseconds() : measure_latency(group),
                   .room_bytes = held + static_cast<std::size_t>(
                                            usable_share * static_cast<double>(room_on(group, device)))};
  // As many stages work at once as will in the run, since they may share a memory bus.
  const int lanes = static_cast<int>(goal.lanes);
  const int turns = (group.size() + lanes - 1) / lanes;
  for (int turn = 0; turn < turns; ++turn) {
    fail_together(group, [&](Progress& progress) {
      if (group.rank() % turns == turn) time_layers(group, stage, goal, now, progress, own);
    });
  }
  std::vector<StageProfile> profiles(group.size());
  group.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(profiles)));

  // Ranks on different kinds of CPU might round differently, so the first one's split counts.
  MeasuredPlan measured;
  fail_together(group,
                [&](Progress&) { measured = plan_from_profiles(model, limits, current, profiles, goal); });
  measured.plan.layers =
      WireReader(group.broadcast_bytes(encode(measured.plan.layers), 0)).get<std::vector<std::vector<int>>>();
  return measured;
}

}  // namespace collectives::detail
