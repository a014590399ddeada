#include "planner/slow_planner.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <random>

namespace collectives::pipeline::test {
namespace {

struct Piece {
  double forward = 0;
  double backward = 0;
  /// The part of `backward` that zero-bubble puts off.
  double weights = 0;
  double parameters = 0;
  double activations = 0;
  double bytes = 0;
  int layers = 0;
};

void add_layer(Piece& piece, const LayerCost& layer, int instance, Recompute mode) {
  const double forward = layer.forward_times.empty() ? layer.forward_time : layer.forward_times[instance];
  const double usual = layer.backward_time.value_or(2 * layer.forward_time);
  const double scale = forward / layer.forward_time;
  piece.forward += forward;
  const double backward = layer.backward_times.empty() ? usual * scale : layer.backward_times[instance];
  piece.backward += backward;
  if (mode != Recompute::full) piece.weights += layer.backward_weights_share * backward;
  if (mode != Recompute::none) piece.backward += (layer.recompute.at(mode).backward_time - usual) * scale;
  piece.parameters += layer.parameter_memory.value_or(0);
  piece.activations += mode == Recompute::none ? layer.activation_memory.value_or(0)
                                               : layer.recompute.at(mode).activation_memory;
  piece.bytes = layer.output_bytes;
  ++piece.layers;
}

std::vector<Piece> cut_into_pieces(const LayerCosts& costs, const Plan& plan) {
  const std::size_t stages = plan.layers.size();
  std::vector<Piece> pieces(stages * plan.layers[0].size());
  std::vector<std::size_t> owners;
  for (std::size_t part = 0; part < pieces.size(); ++part) {
    owners.insert(owners.end(), plan.layers[part % stages][part / stages], part);
  }
  for (std::size_t stage = 0; stage < stages; ++stage) pieces[stage].parameters = costs.working_memory;
  std::size_t next = 0;
  for (const LayerCost& layer : costs.layers) {
    for (int instance = 0; instance < layer.count; ++instance) {
      if (layer.kind != LayerKind::body) {
        add_layer(layer.kind == LayerKind::head ? pieces.front() : pieces.back(), layer, instance,
                  Recompute::none);
        continue;
      }
      add_layer(pieces[owners[next]], layer, instance,
                plan.recompute.empty() ? Recompute::none : plan.recompute[next]);
      ++next;
    }
  }
  return pieces;
}

using StepLists = std::vector<std::vector<Step>>;

class Player {
 public:
  Player(const PlanRequest& request, std::vector<Piece> pieces)
      : request_(request),
        pieces_(std::move(pieces)),
        stages_(static_cast<int>(request.stages.size())),
        clocks_(stages_) {}

  double batch(const StepLists& lists) {
    std::vector<std::size_t> next(stages_);
    const std::function<void(int)> take_step = [&](int stage) {
      const Step& step = lists[stage][next[stage]++];
      if (step.kind != Step::Kind::exchange) return compute(stage, step);
      const int peer = step.messages[0].peer;
      const auto mirrors = [&](const Step& other) {
        return !other.messages.empty() && other.messages[0].peer == stage;
      };
      while (!mirrors(lists[peer][next[peer]])) take_step(peer);
      const std::vector<double> reached = clocks_;
      for (const auto& [from, sent] :
           {std::pair(stage, &step), std::pair(peer, &lists[peer][next[peer]++])}) {
        for (const Message& message : sent->messages) {
          const int part =
              message.chunk * stages_ + from - (message.kind == Message::Kind::gradients ? 1 : 0);
          if (message.is_send) send(part, from, message.peer, reached);
        }
      }
    };
    for (int stage = 0; stage < stages_; ++stage) {
      while (next[stage] < lists[stage].size()) take_step(stage);
    }
    return *std::ranges::max_element(clocks_);
  }

  /// One lap, once the stream has settled.
  double stream(int laps) {
    std::vector<double> results(request_.micro_batches);
    double before = 0;
    for (int lap = 0; lap < laps; ++lap) {
      before = results[0];
      for (double& result : results) {
        clocks_[0] = std::max(clocks_[0], result);
        for (int stage = 0; stage < stages_; ++stage) {
          compute(stage, {});
          if (stage + 1 < stages_) send(stage, stage, stage + 1, std::vector(clocks_));
        }
        if (stages_ > 1) clocks_.back() += wire_time(stages_ - 1);
        result = clocks_.back() + (stages_ > 1 ? request_.stages.back().link_latency : 0);
      }
    }
    return results[0] - before;
  }

  double peak_memory(int stage, const std::vector<Step>& steps) const {
    double memory = 0;
    for (std::size_t part = stage; part < pieces_.size(); part += stages_) memory += pieces_[part].parameters;
    double peak = memory;
    for (const Step& step : steps) {
      if (step.kind == Step::Kind::exchange || request_.schedule == Schedule::forward_only) continue;
      if (step.kind == Step::Kind::backward && request_.schedule == Schedule::zero_bubble) continue;
      memory +=
          pieces_[step.chunk * stages_ + stage].activations * (step.kind == Step::Kind::forward ? 1 : -1);
      peak = std::max(peak, memory);
    }
    return peak;
  }

 private:
  void compute(int stage, const Step& step) {
    const Piece& piece = pieces_[step.chunk * stages_ + stage];
    double time = step.kind == Step::Kind::forward ? piece.forward : piece.backward;
    if (step.kind == Step::Kind::backward && request_.schedule == Schedule::zero_bubble)
      time -= piece.weights;
    if (step.kind == Step::Kind::backward_weights) time = piece.weights;
    clocks_[stage] += time / request_.stages[stage].speed;
  }

  double wire_time(int part) const {
    const std::optional<double> bandwidth = request_.stages[part % stages_].link_bandwidth;
    return bandwidth ? pieces_[part].bytes / (*bandwidth * 1e9) * 1000 : 0;
  }

  void send(int part, int from, int to, const std::vector<double>& reached) {
    const bool waits = pieces_[part].bytes > 65536;
    const double start = waits ? std::max(reached[from], reached[to]) : reached[from];
    const double arrival = start + wire_time(part) + request_.stages[part % stages_].link_latency;
    clocks_[from] = std::max(clocks_[from], waits ? arrival : start + wire_time(part));
    clocks_[to] = std::max(clocks_[to], arrival);
  }

  const PlanRequest& request_;
  std::vector<Piece> pieces_;
  int stages_;
  std::vector<double> clocks_;
};

StepLists lists_of(const PlanRequest& request) {
  return make_schedule(request.schedule, static_cast<int>(request.stages.size()), request.micro_batches,
                       request.chunks);
}

Outcome play_lists(const PlanRequest& request, std::vector<Piece> pieces, const StepLists& lists) {
  Player player(request, std::move(pieces));
  const bool streams =
      request.schedule == Schedule::forward_only && request.objective == Objective::throughput;
  Outcome outcome;
  outcome.step_time = streams ? player.stream(400) : player.batch(lists);
  for (int stage = 0; stage < std::ssize(lists); ++stage) {
    outcome.memory.push_back(player.peak_memory(stage, lists[stage]));
    if (const auto limit = request.stages[stage].memory_limit) {
      outcome.excess = std::max(outcome.excess, outcome.memory.back() - *limit);
    }
  }
  return outcome;
}

}  // namespace

std::optional<std::string> public_costs(const std::string& name) {
  const char* folder = std::getenv("COLLECTIVES_PUBLIC_DATA");
  const std::string path = folder == nullptr ? "" : std::string(folder) + "/layers/" + name;
  return ::access(path.c_str(), R_OK) == 0 ? std::optional(path) : std::nullopt;
}

Problem random_problem(unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  const auto amount = [&](int least, int most) { return static_cast<double>(pick(least, most)); };
  const auto sometimes = [&] { return pick(0, 2) == 0; };

  Problem problem;
  PlanRequest& request = problem.request;
  request.schedule = static_cast<Schedule>(seed % 4);
  request.chunks = request.schedule == Schedule::interleaved ? pick(2, 3) : 1;
  request.stages.resize(request.chunks == 1 ? pick(1, 4) : pick(1, 5 - request.chunks));
  request.micro_batches = pick(1, 7);
  request.objective = sometimes() ? Objective::latency : Objective::throughput;

  const bool has_large_messages = sometimes();
  const auto add = [&](LayerKind kind, int count) {
    LayerCost layer{.name = "layer", .kind = kind, .count = count, .forward_time = amount(1, 20)};
    if (sometimes()) layer.backward_time = amount(1, 50);
    for (int left = sometimes() ? count : 0; left > 0; --left)
      layer.forward_times.push_back(amount(1, 200) / 10);
    for (int left = sometimes() ? count : 0; left > 0; --left) layer.backward_times.push_back(amount(1, 40));
    layer.output_bytes = 1000 * (has_large_messages ? amount(20, 200) : amount(0, 60));
    layer.parameter_memory = amount(0, 40);
    layer.activation_memory = amount(5, 30);
    for (int modes = kind == LayerKind::body ? pick(0, 2) : 0; modes > 0; --modes) {
      const double extra = amount(0, 15);
      layer.recompute[static_cast<Recompute>(pick(1, 4))] = {
          layer.backward_time.value_or(2 * layer.forward_time) + extra, amount(0, 12)};
    }
    if (!layer.recompute.empty() && pick(0, 9) == 0) layer.activation_memory.reset();
    problem.costs.layers.push_back(layer);
  };
  const int parts = static_cast<int>(request.stages.size()) * request.chunks;
  const int layers = request.schedule == Schedule::forward_only ? pick(parts, 8) : pick(parts, 6);
  if (!sometimes()) add(LayerKind::head, 1);
  for (int left = layers; left > 0; left -= problem.costs.layers.back().count)
    add(LayerKind::body, pick(1, left));
  if (!sometimes()) add(LayerKind::tail, pick(1, 2));

  problem.costs.working_memory = seed % 3 * 4;
  const bool has_speeds = sometimes();
  const bool has_links = !sometimes();
  const int limits = pick(0, 3);
  const int held = request.schedule == Schedule::forward_only ? 0 : std::min(request.micro_batches, parts);
  const int limit =
      (layers + 2) * (20 + 12 * held) / static_cast<int>(request.stages.size()) * pick(8, 16) / 10;
  for (StageHardware& stage : request.stages) {
    if (has_speeds) stage.speed = amount(3, 15) / 10;
    if (has_links) stage.link_latency = amount(0, 8);
    if (has_links && !sometimes()) stage.link_bandwidth = amount(1, 10) / 100;
    if (limits > 1) stage.memory_limit = limit;
    if (limits == 1 && !sometimes()) stage.memory_limit = limit + amount(0, 60) - 20;
  }
  return problem;
}

Problem random_zero_bubble_problem(unsigned seed) {
  // Those seeds give 1F1B.
  Problem problem = random_problem(4 * seed + 2);
  problem.request.schedule = Schedule::zero_bubble;
  std::mt19937 random(seed);
  for (LayerCost& layer : problem.costs.layers)
    layer.backward_weights_share = static_cast<double>(random() % 5) / 4;
  return problem;
}

Outcome play(const Problem& problem, const Plan& plan) {
  return play_lists(problem.request, cut_into_pieces(problem.costs, plan), lists_of(problem.request));
}

Optimum brute_force(const Problem& problem) {
  const PlanRequest& request = problem.request;
  std::vector<const LayerCost*> body;
  for (const LayerCost& layer : problem.costs.layers) {
    if (layer.kind == LayerKind::body) body.insert(body.end(), layer.count, &layer);
  }
  const auto stages = static_cast<int>(request.stages.size());
  const auto even = split_evenly(static_cast<int>(body.size()), stages, request.chunks);
  const StepLists lists = lists_of(request);
  Plan plan{std::vector(stages, std::vector<int>(request.chunks))};
  Optimum best;

  const std::function<void()> choose_modes = [&] {
    if (plan.recompute.size() == body.size()) {
      const Outcome outcome = play_lists(request, cut_into_pieces(problem.costs, plan), lists);
      best.excess = std::min(best.excess, outcome.excess);
      if (outcome.excess > 0) return;
      best.step_time = std::min(best.step_time, outcome.step_time);
      if (plan.layers == even) best.even_step_time = std::min(best.even_step_time, outcome.step_time);
      return;
    }
    const LayerCost& layer = *body[plan.recompute.size()];
    const bool trains = request.schedule != Schedule::forward_only;
    for (int index = 0; index < 5; ++index) {
      const auto mode = static_cast<Recompute>(index);
      if (index == 0 ? trains && !layer.activation_memory : !trains || !layer.recompute.contains(mode))
        continue;
      plan.recompute.push_back(mode);
      choose_modes();
      plan.recompute.pop_back();
    }
  };
  const std::function<void(int, int)> choose_counts = [&](int part, int left) {
    if (part == stages * request.chunks) {
      if (left == 0 && std::ranges::count(cut_into_pieces(problem.costs, plan), 0, &Piece::layers) == 0)
        choose_modes();
      return;
    }
    for (int count = 0; count <= left; ++count) {
      plan.layers[part % stages][part / stages] = count;
      choose_counts(part + 1, left - count);
    }
  };
  choose_counts(0, static_cast<int>(body.size()));
  return best;
}

}  // namespace collectives::pipeline::test
