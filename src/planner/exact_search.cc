#include "planner/exact_search.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

namespace collectives::detail {
namespace {

/// About 50 MB, and more than a search could sweep often enough.
constexpr std::size_t most_choices = 500'000;
/// Of one choice in one bound's sweeps, in the units of SplitSpace::effort().
constexpr std::int64_t sweep_effort = 3;

}  // namespace

ExactSearch::ExactSearch(SplitSpace& space, Candidate& best, bool keeps_split)
    : space_(space),
      best_(best),
      parts_(space.table().parts()),
      positions_(space.table().layers() + 1),
      always_blocks_(parts_, true),
      before_((parts_ + 1) * positions_),
      after_(before_.size()) {
  if (!list_choices(keeps_split)) choices_.clear();
  for (const PartChoice& choice : choices_) {
    if (!choice.load.blocks) always_blocks_[choice.part] = false;
  }
  terms_.resize(choices_.size());
  worst_sums_.resize(choices_.size());
}

bool ExactSearch::list_choices(bool keeps_split) {
  const LayerTable& table = space_.table();
  // With room to spare, so that the best candidate's own choices are among them.
  const double most = best_.value * (1 + planning_tolerance);
  std::vector<int> first_begins(parts_ + 1, table.layers());
  for (int part = parts_ - 1; part >= 0; --part) {
    int& begin = first_begins[part] = first_begins[part + 1];
    while (begin > 0 && space_.floor(part, begin - 1, first_begins[part + 1]) <= most) --begin;
  }
  std::vector<bool> reached(positions_);
  reached[0] = true;
  for (int part = 0; part < parts_; ++part) {
    std::vector<bool> next(positions_);
    for (int begin = 0; begin <= table.layers(); ++begin) {
      for (int end = std::max(begin + table.fewest_layers(part), first_begins[part + 1]);
           reached[begin] && end <= table.layers() && space_.floor(part, begin, end) <= most; ++end) {
        if (keeps_split && end != best_.ends[part]) continue;
        const std::size_t count = choices_.size();
        lost_share_ = std::max(lost_share_, space_.add_choices(part, begin, end, most, choices_));
        if (choices_.size() == count) break;
        if (choices_.size() > most_choices) return false;
        next[end] = true;
      }
    }
    reached = std::move(next);
  }
  return true;
}

/// One for each stage being the slowest or fullest by far, and their mean.
void ExactSearch::add_first_bounds() {
  const int stages = space_.table().stages();
  LoadSum mean{PartLoads(parts_)};
  for (int stage = 0; stage < stages; ++stage) {
    if (effort_left_ < 0) return;
    PartLoads loads = best_.loads;
    for (int part = stage; part < parts_; part += stages) {
      loads[part].forward *= 2;
      loads[part].backward *= 2;
      loads[part].backward_weights *= 2;
      loads[part].parameters += best_.value;
    }
    mean.blend(1, bounds_.emplace_front(deciding_bound(std::move(loads))).sum, 1.0 / stages);
  }
  bounds_.push_front({std::move(mean)});
  if (blended_) bounds_.push_front(*blended_);
}

ExactSearch::Bound ExactSearch::deciding_bound(PartLoads loads) {
  effort_left_ -= 2 * space_.effort();
  for (int part = 0; part < parts_; ++part) loads[part].blocks = always_blocks_[part];
  return {space_.deciding_sum(loads)};
}

/// Returns whether it ruled anything out. Every choice that remains had a path through it.
bool ExactSearch::apply(const Bound& bound, Open& open) {
  effort_left_ -= sweep_effort * std::ssize(open);
  for (const int index : open) {
    const PartChoice& choice = choices_[index];
    terms_[index] = bound.sum.term(choice.part, choice.load);
    before_[start_of(choice)] = before_[end_of(choice)] = unbounded;
    after_[start_of(choice)] = after_[end_of(choice)] = unbounded;
  }
  before_.front() = bound.sum.constant;
  after_.back() = 0;
  for (const int index : open) {
    double& least = before_[end_of(choices_[index])];
    least = std::min(least, before_[start_of(choices_[index])] + terms_[index]);
  }
  for (const int index : std::views::reverse(open)) {
    double& least = after_[start_of(choices_[index])];
    least = std::min(least, after_[end_of(choices_[index])] + terms_[index]);
  }
  const double target = threshold();
  return 0 < std::erase_if(open, [&](int index) {
           const double sum =
               before_[start_of(choices_[index])] + terms_[index] + after_[end_of(choices_[index])];
           if (bound.is_limit) return sum > 0;
           worst_sums_[index] = std::max(worst_sums_[index], sum);
           return sum >= target;
         });
}

/// Goes on until no bound rules out any more, so that each choice that remains has a path through it.
void ExactSearch::narrow(Open& open) {
  const std::size_t most_bounds = 32 + 2 * static_cast<std::size_t>(space_.table().stages());
  while (bounds_.size() > most_bounds) bounds_.pop_back();
  bounds_.push_front(deciding_bound(least_loads(open)));
  for (const int index : open) worst_sums_[index] = 0;
  for (bool changed = true; std::exchange(changed, false);) {
    for (auto next = bounds_.begin(); next != bounds_.end();) {
      if (open.empty() || effort_left_ < 0) return;
      const auto bound = next++;
      if (!apply(*bound, open)) continue;
      bounds_.splice(bounds_.begin(), bounds_, bound);
      changed = true;
    }
  }
}

PartLoads ExactSearch::least_loads(const Open& open) const {
  PartLoads loads(parts_);
  int part = -1;
  for (const int index : open) {
    const PartChoice& choice = choices_[index];
    PartLoad& least = loads[choice.part];
    if (std::exchange(part, choice.part) != choice.part) least = choice.load;
    for (const auto field : load_fields) least.*field = std::min(least.*field, choice.load.*field);
  }
  return loads;
}

ExactSearch::Open ExactSearch::all_choices() const {
  Open open(choices_.size());
  std::iota(open.begin(), open.end(), 0);
  return open;
}

std::vector<int> ExactSearch::cheapest_path(const Open& open, const std::vector<double>& costs) {
  for (const int index : open)
    after_[start_of(choices_[index])] = after_[end_of(choices_[index])] = unbounded;
  after_.back() = 0;
  const auto through = [&](int index) { return costs[index] + after_[end_of(choices_[index])]; };
  for (const int index : std::views::reverse(open)) {
    double& least = after_[start_of(choices_[index])];
    least = std::min(least, through(index));
  }
  std::vector<int> path;
  std::size_t at = 0;
  for (const int index : open) {
    if (start_of(choices_[index]) != at || through(index) > after_[at]) continue;
    path.push_back(index);
    at = end_of(choices_[index]);
  }
  return path;
}

/// Returns the reason why it is not below the best.
ExactSearch::Bound ExactSearch::try_path(const std::vector<int>& path) {
  Candidate candidate;
  for (const int index : path) {
    candidate.ends.push_back(choices_[index].end);
    candidate.points.push_back(choices_[index].point);
    candidate.loads.push_back(choices_[index].load);
  }
  effort_left_ -= space_.effort();
  if (auto limit = space_.broken_limit(candidate.loads)) return {std::move(*limit), true};
  candidate.value = space_.value(candidate.loads);
  if (candidate.value < best_.value * (1 - planning_tolerance)) best_ = candidate;
  return deciding_bound(std::move(candidate.loads));
}

/// Divides the choices of the part where the path could give up most of `sum`. Those that would are first.
void ExactSearch::branch(const Open& open, const std::vector<int>& path, const LoadSum& sum,
                         std::vector<Open>& stack) const {
  const auto saving = [&](int index) {
    const int part = choices_[index].part;
    return sum.term(part, choices_[path[part]].load) - sum.term(part, choices_[index].load);
  };
  int rival = -1;
  for (const int index : open) {
    if (index != path[choices_[index].part] && (rival < 0 || saving(index) > saving(rival))) rival = index;
  }
  if (rival < 0) return;
  const int part = choices_[rival].part;
  const bool saves = saving(rival) > 0;
  Open first;
  Open second;
  for (const int index : open) {
    const bool goes_first = saves ? saving(index) > 0 : index != path[part];
    if (choices_[index].part != part || goes_first) first.push_back(index);
    if (choices_[index].part != part || !goes_first) second.push_back(index);
  }
  stack.push_back(std::move(second));
  stack.push_back(std::move(first));
}

/// Any one sum can be kept low by moving work off its chain, above all when a stage has several chunks. A
/// weighted mean of sums is a bound too, and cannot. This finds good weights by fictitious play: in turn, the
/// best path against the mean of the sums so far, and the deciding sum of the mean of the paths so far.
double ExactSearch::blend_bounds(std::int64_t effort) {
  constexpr int most_rounds = 5000;
  const Open open = all_choices();
  LoadSum mean_sum{PartLoads(parts_)};
  LoadSum mean_path{best_.loads};
  double greatest = 0;
  effort_left_ = effort;
  for (int round = 0; round < most_rounds && effort_left_ > 0 && !open.empty(); ++round) {
    const double share = 2.0 / (round + 2);
    mean_sum.blend(1 - share, deciding_bound(mean_path.weights).sum, share);
    // This prices memory as if filling the stage once more would double the step.
    if (const auto limit = space_.broken_limit(mean_path.weights); limit && limit->constant < 0) {
      mean_sum.blend(1, *limit, share * best_.value / -limit->constant);
    }
    effort_left_ -= sweep_effort * std::ssize(open) / 2;
    for (const int index : open) terms_[index] = mean_sum.term(choices_[index].part, choices_[index].load);
    LoadSum path;
    for (const int index : cheapest_path(open, terms_)) path.weights.push_back(choices_[index].load);
    if (const double bound = mean_sum.constant + after_.front(); bound > greatest) {
      greatest = bound;
      blended_ = {mean_sum};
    }
    mean_path.blend(1 - share / 2, path, share / 2);
  }
  return std::min(greatest, best_.value);
}

bool ExactSearch::rule_out_below(double target, std::int64_t effort) {
  if (choices_.empty()) return false;
  target_ = target;
  effort_left_ = effort;
  add_first_bounds();
  std::vector<Open> stack = {all_choices()};
  while (!stack.empty()) {
    Open open = std::move(stack.back());
    stack.pop_back();
    narrow(open);
    if (open.empty()) continue;
    if (effort_left_ < 0) return false;
    // Its choices come least close to being ruled out.
    const std::vector<int> path = cheapest_path(open, worst_sums_);
    const Bound& bound = bounds_.emplace_front(try_path(path));
    if (apply(bound, open)) {
      stack.push_back(std::move(open));
    } else {
      branch(open, path, bound.sum, stack);
    }
  }
  return true;
}

}  // namespace collectives::detail
