#include "planner/analyze/measure.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "core/errors.h"
#include "core/text.h"
#include "planner/analyze/autograd.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;
using pipeline::TraceClock;

/// Gives each operator to the outermost body layer around it, or else to the outermost head or tail.
void keep_scoped_calls(Trace& trace) {
  const std::vector<Label>& labels = trace.names.labels;
  std::vector<LabelId> layer_of(labels.size(), no_label);
  for (LabelId id = 0; id < labels.size(); ++id) {
    if (!labels[id].is_scope) continue;
    const LabelId outer = labels[id].parent == no_label ? no_label : layer_of[labels[id].parent];
    const bool wins = outer == no_label
                          ? labels[id].kind.has_value()
                          : labels[id].kind == LayerKind::body && labels[outer].kind != LayerKind::body;
    layer_of[id] = wins ? id : outer;
  }
  for (NamedSpan& span : trace.spans) span.label = layer_of[span.label];
  std::erase_if(trace.spans, [](const NamedSpan& span) { return span.label == no_label; });
}

/// Drops a match inside another, and a head or tail around the body.
void keep_outermost_calls(Trace& trace, bool by_thread) {
  const auto kind_of = [&](const NamedSpan& span) { return trace.names.labels[span.label].kind; };
  std::size_t kept = 0;
  for (const NamedSpan& span : trace.spans) {
    if (!kind_of(span) || span.pass == LayerPass::outside) continue;
    if (kept > 0) {
      const NamedSpan& last = trace.spans[kept - 1];
      const bool is_same_track = by_thread ? last.thread == span.thread
                                           : trace.process_of(last.thread) == trace.process_of(span.thread);
      if (is_same_track && span.start + span.duration / 2 < last.end()) {
        if (kind_of(last) == LayerKind::body || kind_of(span) != LayerKind::body) continue;
        --kept;
      }
    }
    trace.spans[kept++] = span;
  }
  trace.spans.resize(kept);
}

/// The times of one pass of one layer, in order.
struct TimeSeries {
  void add(std::int64_t step, double time, bool merges) {
    const bool is_new = std::exchange(last_step, step) != step;
    if (is_new) counts.push_back(0);
    if (merges && !is_new) {
      times.back() += time;
    } else {
      times.push_back(time);
      ++counts.back();
    }
  }

  std::vector<double> times;
  /// How many of them each step has.
  std::vector<std::int64_t> counts;
  std::int64_t last_step = -1;
};

struct LayerInstance {
  const Label* label = nullptr;
  Nanos first = max_trace_time;
  TimeSeries forward{};
  TimeSeries backward{};
};

class ProcessMeter {
 public:
  ProcessMeter(const Trace& trace, TraceDialect dialect, std::optional<int> micro_batches,
               const LayerCalls& calls)
      : names_(trace.names),
        dialect_(dialect),
        given_(dialect == TraceDialect::scope_paths ? micro_batches.value_or(1) : micro_batches),
        calls_(calls),
        steps_(find_steps(trace, dialect, calls)) {}

  RankCosts measure(const DeviceTimes* device, const std::vector<double>& backward) {
    collect(device, backward);
    count_steps();
    number_body();
    std::multimap<Nanos, LayerInstance*> ends;
    for (auto& [key, instance] : instances_) {
      if (instance.label->kind != LayerKind::body && !instance.forward.times.empty())
        ends.emplace(instance.first, &instance);
    }
    std::map<std::pair<LayerKind, std::string>, std::size_t> places;
    for (const auto& [start, instance] : ends) {
      MeasuredLayer part = summarise(*instance, std::ssize(places));
      spread_if_rare(part, std::ssize(instance->forward.times));
      const auto [place, is_new] = places.try_emplace({part.kind, part.name}, rank_.layers.size());
      if (is_new) {
        rank_.layers.push_back(part);
        continue;
      }
      MeasuredLayer& whole = rank_.layers[place->second];
      whole.forward += part.forward;
      if (part.backward) whole.backward = whole.backward.value_or(0) + *part.backward;
    }
    return std::move(rank_);
  }

 private:
  /// A family, a number, the label where that is not enough, and a place in a run of equal names.
  using Key = std::tuple<std::uint32_t, std::int32_t, LabelId, std::int64_t>;

  /// Body layers that share a name without a number are told apart by their order.
  struct Run {
    std::int64_t calls = 0;
    std::int64_t next = 0;
    std::int64_t step = -1;
    std::int64_t ends_seen = 0;
  };

  static bool is_counted(const Label& label) {
    return label.kind == LayerKind::body && label.index < 0 && !label.is_scope;
  }

  /// A run ends with its step, its enclosing span, a head or tail, or the number of layers if that is known.
  std::int64_t next_in_run(const NamedSpan& call, std::int64_t step) {
    const Label& label = names_.labels[call.label];
    Run& run = runs_[call.label];
    std::int64_t length = label.wanted >= 0 ? names_.wanted()[label.wanted].count : 0;
    if (length == 0 && given_)
      length = run.calls / (*given_ * std::max<std::int64_t>(std::ssize(steps_.measured), 1));
    if (call.starts_run || run.step != step || run.ends_seen != ends_seen_ || run.next == length)
      run.next = 0;
    run.step = step;
    run.ends_seen = ends_seen_;
    if (std::cmp_greater_equal(run.next, max_layer_instances)) {
      throw_invalid(
          "{} comes more than {} times in a row; give --micro-batches, or name another layer with --layers",
          quote(label.text), max_layer_instances);
    }
    most_in_run_ = std::max(most_in_run_, run.next + 1);
    return run.next++;
  }

  void collect(const DeviceTimes* device, const std::vector<double>& backward) {
    for (const NamedSpan& call : calls_) {
      if (call.pass == LayerPass::forward && is_counted(names_.labels[call.label]) &&
          steps_.step_of(call) >= 0) {
        ++runs_[call.label].calls;
      }
    }
    const bool merges = dialect_ == TraceDialect::scope_paths;
    std::map<LabelId, bool> is_measured;
    for (std::size_t number = 0; number < calls_.size(); ++number) {
      const NamedSpan& call = calls_[number];
      const Label& label = names_.labels[call.label];
      const std::int64_t step = steps_.step_of(call);
      if (label.kind == LayerKind::body && call.pass == LayerPass::forward)
        is_measured[call.label] |= step >= 0;
      if (step < 0) continue;
      rank_.recomputed += call.pass == LayerPass::recompute;
      ends_seen_ += label.kind != LayerKind::body;
      // The order of a later pass does not say which layer it is.
      if (is_counted(label) && call.pass != LayerPass::forward && most_in_run_ > 1) continue;
      const std::int64_t place =
          is_counted(label) && call.pass == LayerPass::forward ? next_in_run(call, step) : 0;
      LayerInstance& instance = instances_[{
          label.family, label.index, label.index < 0 || label.is_scope ? call.label : no_label, place}];
      if (instance.label == nullptr || call.pass == LayerPass::forward) instance.label = &label;
      const double time = device != nullptr ? device->launched(call.thread, call.start, call.end())
                                            : static_cast<double>(call.duration);
      if (call.pass == LayerPass::forward) {
        instance.first = std::min(instance.first, call.start);
        instance.forward.add(step, time, merges);
      }
      if (call.pass == LayerPass::backward) {
        instance.backward.add(step, time, merges);
      } else if (!backward.empty() && backward[number] >= 0) {
        instance.backward.add(step, backward[number], false);
      }
    }
    for (const auto& [label, measured] : is_measured) {
      if (measured) continue;
      rank_.notes.push_back(
          fmt::format("{} has no whole forward pass in the measured steps, and is left out.",
                      quote(names_.labels[label].text)));
    }
    if (most_in_run_ > 1) {
      rank_.notes.emplace_back(
          "The layers' names have no numbers, so they are told apart by their order. If that gives too many, "
          "give --micro-batches.");
    }
  }

  void count_steps() {
    std::vector<double> calls;
    for (const bool of_body : {true, false}) {
      for (const auto& [key, instance] : instances_) {
        const auto count = static_cast<double>(instance.forward.times.size());
        if (count > 0 && (instance.label->kind == LayerKind::body) == of_body) calls.push_back(count);
      }
      if (!calls.empty()) break;
    }
    if (calls.empty()) return;
    trips_ = static_cast<std::int64_t>(median_of(calls));
    rank_.steps = std::max<std::int64_t>(std::ssize(steps_.measured), 1);
    rank_.warm_up_steps = steps_.warm_up;
    if (steps_.measured.empty() && dialect_ == TraceDialect::spans) {
      rank_.micro_batches = std::min<std::int64_t>(given_.value_or(1), trips_);
      rank_.warm_up_steps = count_warm_up_steps(trips_ / rank_.micro_batches);
      rank_.steps = trips_ / rank_.micro_batches - rank_.warm_up_steps;
      early_trips_ = rank_.warm_up_steps * rank_.micro_batches;
      rank_.notes.emplace_back("The trace marks no steps, so they are counted from the layers' calls.");
      if (given_ <= trips_) given_.reset();
      if (!given_) return;
    } else if (steps_.measured.empty()) {
      rank_.notes.emplace_back("The trace marks no steps, so all of it counts as one.");
    }
    const std::int64_t seen = std::max<std::int64_t>((trips_ + rank_.steps / 2) / rank_.steps, 1);
    rank_.micro_batches = given_ ? *given_ : seen;
    if (dialect_ == TraceDialect::spans && rank_.micro_batches != seen) {
      rank_.notes.push_back(
          fmt::format("A layer is called {} time(s) in a step, but its total is divided among {} "
                      "micro-batch(es), as asked.",
                      seen, rank_.micro_batches));
    }
  }

  /// One time for each micro-batch, where the calls can be dealt out evenly, or else each step's share.
  std::vector<double> times_per_micro_batch(const TimeSeries& series) const {
    std::vector<double> times;
    auto next = series.times.begin();
    const auto take = [&](std::int64_t count) {
      const auto first = std::exchange(next, next + count);
      return std::accumulate(first, next, 0.0);
    };
    if (!given_) {
      const std::int64_t each = std::max<std::int64_t>((std::ssize(series.times) + trips_ / 2) / trips_, 1);
      while (series.times.end() - next >= each) times.push_back(take(each));
      times.erase(times.begin(), times.begin() + std::min(early_trips_, std::ssize(times) - 1));
      return times;
    }
    const bool fills_steps = dialect_ == TraceDialect::spans || std::ssize(series.counts) == rank_.steps;
    const bool is_even = fills_steps && std::ranges::all_of(series.counts, [&](std::int64_t count) {
                           return count % *given_ == 0;
                         });
    for (const std::int64_t count : series.counts) {
      for (int part = 0; part < (is_even ? *given_ : 1); ++part) {
        times.push_back(is_even ? take(count / *given_) : take(count) / *given_);
      }
    }
    if (!fills_steps) times.resize(rank_.steps);
    return times;
  }

  MeasuredLayer summarise(LayerInstance& instance, std::int64_t position) {
    MeasuredLayer layer{names_.name_of(*instance.label), *instance.label->kind, position,
                        rank_.average(times_per_micro_batch(instance.forward))};
    if (!instance.backward.times.empty())
      layer.backward = rank_.average(times_per_micro_batch(instance.backward));
    return layer;
  }

  /// What runs once in a step is not paid for by every micro-batch. Without steps, a call may just be cut
  /// off.
  void spread_if_rare(MeasuredLayer& end, std::int64_t calls) {
    if (given_ || steps_.measured.empty() || 2 * calls > trips_) return;
    const double share = static_cast<double>(calls) / static_cast<double>(trips_);
    end.forward *= share;
    if (end.backward) *end.backward *= share;
    rank_.notes.push_back(fmt::format("{} runs in {} of {} micro-batches, so its time is spread over all.",
                                      quote(end.name), calls, trips_));
  }

  /// Numbers that are all different are the model's. Otherwise each kind counts for itself, and the order in
  /// time decides.
  void number_body() {
    std::vector<LayerInstance*> body;
    std::set<std::int32_t> numbers;
    std::map<std::pair<std::uint32_t, LabelId>, Nanos> list_starts;
    for (auto& [key, instance] : instances_) {
      if (instance.label->kind != LayerKind::body || instance.forward.times.empty()) continue;
      body.push_back(&instance);
      numbers.insert(instance.label->index);
      Nanos& start = list_starts.try_emplace({instance.label->family, instance.label->parent}, instance.first)
                         .first->second;
      start = std::min(start, instance.first);
    }
    if (body.empty()) return;
    // PyTorch counts each class of module for itself.
    const bool has_several_classes =
        body[0]->label->is_module && list_starts.begin()->first.first != list_starts.rbegin()->first.first;
    const bool is_numbered = numbers.size() == body.size() && *numbers.begin() >= 0 && !has_several_classes;
    rank_.counts_from_zero = !is_numbered || (body[0]->label->is_module && *numbers.begin() == 0);
    std::multimap<std::pair<Nanos, std::int32_t>, LayerInstance*> order;
    for (LayerInstance* instance : body) {
      const Label& label = *instance->label;
      // A graph compiler moves single operators far ahead of their layer.
      const Nanos start = label.is_scope ? list_starts[{label.family, label.parent}] : instance->first;
      order.emplace(std::pair(start, label.index), instance);
    }
    for (std::int64_t place = 0; const auto& [key, instance] : order) {
      rank_.layers.push_back(summarise(*instance, is_numbered ? instance->label->index : place++));
    }
  }

  const LabelTable& names_;
  TraceDialect dialect_;
  std::optional<int> given_;
  LayerCalls calls_;
  StepWindows steps_;
  std::map<Key, LayerInstance> instances_;
  std::map<LabelId, Run> runs_;
  std::int64_t ends_seen_ = 0;
  std::int64_t most_in_run_ = 0;
  /// How many micro-batches went through the layers, and how many of them are still to be dropped as warm-up.
  std::int64_t trips_ = 1;
  std::int64_t early_trips_ = 0;
  RankCosts rank_;
};

std::string name_dialect(const Trace& trace, TraceDialect dialect, const NamedSpan& call) {
  if (dialect == TraceDialect::scope_layer) return "Ascend Scope Layer";
  if (dialect == TraceDialect::scope_paths) return "MindSpore scope paths";
  return trace.names.labels[call.label].is_module ? "PyTorch modules" : "annotations";
}

}  // namespace

std::vector<RankCosts> measure_layers(Trace& trace, TraceDialect dialect,
                                      const pipeline::AnalysisOptions& options) {
  const bool is_ascend = dialect != TraceDialect::spans;
  dialect == TraceDialect::scope_paths ? keep_scoped_calls(trace) : keep_outermost_calls(trace, !is_ascend);
  const auto process_of = [&](const NamedSpan& span) { return trace.process_of(span.thread); };
  const auto in_time = [&](const NamedSpan& span) { return std::pair(process_of(span), span.start); };
  if (!std::ranges::is_sorted(trace.spans, {}, in_time)) std::ranges::sort(trace.spans, {}, in_time);
  sort_steps(trace);
  const DeviceTimes device(trace);
  const BackwardTimes backward(trace);

  std::vector<RankCosts> ranks;
  for (auto next = trace.spans.begin(); next != trace.spans.end();) {
    const LayerCalls calls =
        std::ranges::equal_range(next, trace.spans.end(), process_of(*next), {}, process_of);
    next = calls.end();
    const bool has_device = is_ascend || std::ranges::any_of(calls, [&](const NamedSpan& call) {
                              return device.launched(call.thread, call.start, call.end()) > 0;
                            });
    const TraceClock clock = options.clock.value_or(has_device ? TraceClock::device : TraceClock::host);
    if (clock == TraceClock::device && !has_device) {
      throw_invalid("its layers launch no work on a device; use --clock host, or leave the flag out");
    }
    if (clock == TraceClock::host && is_ascend) {
      throw_invalid("its scopes are timed on the device only; use --clock device, or leave the flag out");
    }
    const DeviceTimes* const launches = clock == TraceClock::device && !is_ascend ? &device : nullptr;
    RankCosts rank =
        ProcessMeter(trace, dialect, options.micro_batches, calls)
            .measure(launches, is_ascend ? std::vector<double>() : backward.of_calls(calls, launches));
    rank.dialect = name_dialect(trace, dialect, calls[calls.size() / 2]);
    rank.clock = clock;
    if (dialect == TraceDialect::scope_paths && !options.micro_batches) {
      rank.notes.emplace_back(
          "Scope paths do not show micro-batches. If a step has several, give --micro-batches.");
    }
    if (!rank.layers.empty()) ranks.push_back(std::move(rank));
  }
  return ranks;
}

}  // namespace collectives::detail
