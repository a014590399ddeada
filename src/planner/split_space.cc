#include "planner/split_space.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace collectives::detail {
namespace {

int begin_of(const std::vector<int>& ends, int part) { return part == 0 ? 0 : ends[part - 1]; }

/// The last number from `low` to `high` for which `holds` is true, or `low` - 1. It is true of those before.
template <class Holds>
int last_holding(int low, int high, const Holds& holds) {
  while (low <= high) {
    const int middle = low + (high - low) / 2;
    holds(middle) ? low = middle + 1 : high = middle - 1;
  }
  return high;
}

}  // namespace

SplitSpace::SplitSpace(SearchGoal goal, const pipeline::PlanRequest& request, const LayerTable& table,
                       const Simulator& simulator, Frontiers& frontiers)
    : goal_(goal), request_(request), table_(table), simulator_(simulator), frontiers_(frontiers) {
  for (const pipeline::StageHardware& stage : request.stages) {
    least_limit_ = std::min(least_limit_, stage.memory_limit.value_or(unbounded));
  }
  for (const pipeline::StageHardware& stage : request.stages) {
    const double limit = stage.memory_limit.value_or(unbounded);
    limits_.push_back(tolerant_limit(stage));
    handicaps_.push_back(stage.memory_limit ? least_limit_ - limit : -unbounded);
  }
  for (const BodyLayer& layer : table.body()) {
    double quickest = unbounded;
    for (const ModeCost& cost : layer.modes) quickest = std::min(quickest, cost.total.time());
    quickest_before_.push_back(quickest_before_.back() + quickest);
  }
}

std::int64_t SplitSpace::effort() const {
  // Fitting the chunks of a stage together is what takes long, when it is needed.
  const std::int64_t per_part = 20 * (least_limit_ != unbounded ? request_.chunks * request_.chunks : 1);
  return (goal_ == SearchGoal::time ? simulator_.effort() : 0) + per_part * table_.parts();
}

PartLoad SplitSpace::load_at(int part, int begin, int end, int point) {
  return table_.load(part, begin, end, frontiers_.of(begin, end).points[point].total);
}

int SplitSpace::quickest_point(int begin, int end) {
  return frontiers_.of(begin, end).points.back().quickest;
}

double SplitSpace::own_memory(int part, const PartLoad& load) const {
  return load.parameters + simulator_.most_held(part) * load.activations;
}

int SplitSpace::last_fitting_point(int part, int begin, int end) {
  const std::vector<Frontier::Point>& points = frontiers_.of(begin, end).points;
  const double room = limits_[part % table_.stages()] - own_memory(part, table_.load(part, begin, end, {}));
  return last_holding(0, static_cast<int>(points.size()) - 1, [&](int point) {
    return simulator_.most_held(part) * points[point].total.activations <= room;
  });
}

int SplitSpace::quickest_fitting_point(int part, int begin, int end) {
  const int last = last_fitting_point(part, begin, end);
  return last < 0 ? last : frontiers_.of(begin, end).points[last].quickest;
}

double SplitSpace::memory_value(int stage, const PartLoads& loads) const {
  return simulator_.peak_memory(stage, loads) + handicaps_[stage];
}

bool SplitSpace::fits(int stage, const PartLoads& loads) const {
  return limits_[stage] == unbounded || simulator_.peak_memory(stage, loads) <= limits_[stage];
}

void SplitSpace::set_point(Candidate& candidate, int part, int point) {
  candidate.points[part] = point;
  candidate.loads[part] = load_at(part, begin_of(candidate.ends, part), candidate.ends[part], point);
}

Candidate SplitSpace::complete(std::vector<int> ends) {
  const int parts = table_.parts();
  Candidate candidate{std::move(ends), std::vector<int>(parts), PartLoads(parts)};
  for (int part = 0; part < parts; ++part) {
    const int point =
        goal_ == SearchGoal::memory
            ? 0
            : quickest_fitting_point(part, begin_of(candidate.ends, part), candidate.ends[part]);
    if (point < 0) return {};
    set_point(candidate, part, point);
  }
  for (int stage = 0; goal_ == SearchGoal::time && stage < table_.stages(); ++stage) {
    if (fits(stage, candidate.loads)) continue;
    if (!make_room(candidate, stage)) return {};
    use_spare_room(candidate, stage);
  }
  candidate.value = value(candidate.loads);
  return candidate;
}

/// Recomputes more wherever that frees the most memory for its time, until the stage fits.
bool SplitSpace::make_room(Candidate& candidate, int stage) {
  while (!fits(stage, candidate.loads)) {
    const LoadSum peak = simulator_.memory_at_peak(stage, candidate.loads);
    int best_part = -1;
    int best_point = 0;
    double best_rate = 0;
    for (int part = stage; part < table_.parts(); part += table_.stages()) {
      const auto& points = frontiers_.of(begin_of(candidate.ends, part), candidate.ends[part]).points;
      const int from = candidate.points[part];
      if (from == 0) continue;
      // A long frontier is walked in strides.
      const int to = std::max(from - 1 - static_cast<int>(points.size() / 16), 0);
      const double rate = peak.weights[part].activations *
                          (points[from].total.activations - points[to].total.activations) /
                          (points[to].total.time() - points[from].total.time());
      if (rate <= best_rate) continue;
      std::tie(best_part, best_point, best_rate) = std::tuple(part, to, rate);
    }
    if (best_part < 0) return false;
    set_point(candidate, best_part, best_point);
  }
  return true;
}

void SplitSpace::use_spare_room(Candidate& candidate, int stage) {
  for (int part = table_.parts() - table_.stages() + stage; part >= 0; part -= table_.stages()) {
    const int quickest = quickest_point(begin_of(candidate.ends, part), candidate.ends[part]);
    const auto fits_at = [&](int point) {
      set_point(candidate, part, point);
      return fits(stage, candidate.loads);
    };
    set_point(candidate, part, last_holding(candidate.points[part] + 1, quickest, fits_at));
  }
}

double SplitSpace::value(const PartLoads& loads) const {
  if (goal_ == SearchGoal::time) return simulator_.step_time(loads);
  double worst = 0;
  for (int stage = 0; stage < table_.stages(); ++stage) worst = std::max(worst, memory_value(stage, loads));
  return worst;
}

double SplitSpace::unevenness(const PartLoads& loads) const {
  double squares = 0;
  for (int stage = 0; stage < table_.stages(); ++stage) {
    double amount = 0;
    if (goal_ == SearchGoal::memory) {
      amount = std::max(memory_value(stage, loads), 0.0);
    } else {
      for (int part = stage; part < table_.parts(); part += table_.stages()) amount += work(loads[part]);
    }
    squares += amount * amount;
  }
  return squares;
}

int SplitSpace::fullest_stage(const PartLoads& loads) const {
  return std::ranges::max(std::views::iota(0, table_.stages()), {},
                          [&](int stage) { return memory_value(stage, loads); });
}

LoadSum SplitSpace::deciding_sum(const PartLoads& loads) const {
  if (goal_ == SearchGoal::time) return simulator_.critical_path(loads);
  const int worst = fullest_stage(loads);
  LoadSum sum = simulator_.memory_at_peak(worst, loads);
  sum.constant = handicaps_[worst];
  return sum;
}

std::optional<LoadSum> SplitSpace::broken_limit(const PartLoads& loads) const {
  const int stage = fullest_stage(loads);
  if (goal_ == SearchGoal::memory || fits(stage, loads)) return std::nullopt;
  LoadSum sum = simulator_.memory_at_peak(stage, loads);
  sum.constant = -limits_[stage];
  return sum;
}

double SplitSpace::floor(int part, int begin, int end) {
  if (goal_ == SearchGoal::memory) {
    return own_memory(part, load_at(part, begin, end, 0)) + handicaps_[part % table_.stages()];
  }
  return work(table_.load(part, begin, end, {.backward = quickest_before_[end] - quickest_before_[begin]}));
}

double SplitSpace::add_choices(int part, int begin, int end, double most, std::vector<PartChoice>& choices) {
  const auto add = [&](int point) {
    choices.push_back({part, begin, end, point, load_at(part, begin, end, point)});
  };
  if (goal_ == SearchGoal::memory) {
    add(0);
    return 0;
  }
  const int last = last_fitting_point(part, begin, end);
  if (last < 0) return 0;
  const Frontier& frontier = frontiers_.of(begin, end);
  if (defers_weights()) {
    QuickestTimes times;
    for (int point = last; point >= 0; --point) {
      const RecomputeTotal& total = frontier.points[point].total;
      if (times.beat(total) || work(load_at(part, begin, end, point)) > most) continue;
      times.add(total);
      add(point);
    }
  } else if (request_.chunks > 1 && limits_[part % table_.stages()] != unbounded) {
    // Other chunks of the stage can use the memory that a part leaves.
    for (int point = 0; point <= last; ++point) add(point);
  } else {
    add(last);
    if (last == quickest_point(begin, end)) return 0;
  }
  return frontier.lost_time == 0 ? 0 : frontier.lost_time / frontier.least_backward;
}

double SplitSpace::simple_bound() {
  if (goal_ == SearchGoal::memory) return 0;
  const int last = table_.parts() - 1;
  double total = floor(0, 0, table_.layers()) * request_.stages.front().speed;
  if (last > 0) total += floor(last, table_.layers(), table_.layers()) * request_.stages.back().speed;
  double speeds = 0;
  for (const pipeline::StageHardware& stage : request_.stages) speeds += stage.speed;
  // All the work must be done, and one micro-batch's is done in a row unless some of it is put off.
  if (defers_weights()) return total / speeds;
  const double fastest = std::ranges::max(request_.stages, {}, &pipeline::StageHardware::speed).speed;
  return total / std::min(speeds, fastest * request_.micro_batches);
}

std::vector<int> SplitSpace::balanced_ends() {
  const int parts = table_.parts();
  const int layers = table_.layers();
  std::vector<std::vector<int>> begins(parts, std::vector(layers + 1, -1));
  std::vector<double> worst(layers + 1, unbounded);
  worst[0] = 0;
  for (int part = 0; part < parts; ++part) {
    std::vector<double> next(layers + 1, unbounded);
    for (int end = part + 1 == parts ? layers : 0; end <= layers; ++end) {
      for (int begin = end - table_.fewest_layers(part); begin >= 0; --begin) {
        if (worst[begin] >= next[end]) continue;
        double own = floor(part, begin, end);
        if (own >= next[end]) break;
        if (goal_ == SearchGoal::time) {
          const int point = quickest_fitting_point(part, begin, end);
          if (point < 0) break;
          own = work(load_at(part, begin, end, point));
        }
        if (own >= next[end]) break;
        next[end] = std::max(own, worst[begin]);
        begins[part][end] = begin;
      }
    }
    worst = std::move(next);
  }
  if (worst[layers] == unbounded) return {};
  std::vector<int> ends(parts, layers);
  for (int part = parts - 1; part > 0; --part) ends[part - 1] = begins[part][ends[part]];
  return ends;
}

pipeline::Plan SplitSpace::to_plan(const Candidate& candidate) {
  pipeline::Plan plan{std::vector<std::vector<int>>(table_.stages()), request_.schedule,
                      request_.micro_batches};
  for (int part = 0; part < table_.parts(); ++part) {
    const int begin = begin_of(candidate.ends, part);
    plan.layers[part % table_.stages()].push_back(candidate.ends[part] - begin);
    const auto modes = frontiers_.modes(begin, candidate.ends[part], candidate.points[part]);
    plan.recompute.insert(plan.recompute.end(), modes.begin(), modes.end());
  }
  if (std::ranges::count(plan.recompute, pipeline::Recompute::none) == table_.layers())
    plan.recompute.clear();
  return plan;
}

}  // namespace collectives::detail
