#include "planner/analyze/measure.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "planner/analyze/memory_meter.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;
using pipeline::TraceClock;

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

  double sum() const { return std::accumulate(times.begin(), times.end(), 0.0); }

  std::vector<double> times;
  /// How many of them each step has.
  std::vector<std::int64_t> counts;
  std::int64_t last_step = -1;
};

struct LayerInstance {
  /// Null for a remainder.
  const Label* label = nullptr;
  Nanos first = max_trace_time;
  TimeSeries forward{};
  /// From spans of the backward pass, and from autograd's nodes. Both show the same work.
  TimeSeries backward{};
  TimeSeries gradients{};
  /// The most that any call needs, and the bytes that each keeps for the backward pass.
  std::optional<LayerMemory> memory{};
  TimeSeries activations{};
};

class ProcessMeter {
 public:
  ProcessMeter(const Trace& trace, TraceDialect dialect, std::optional<int> micro_batches,
               const CallIndex& models, const LayerCalls& calls)
      : trace_(trace),
        names_(trace.names),
        dialect_(dialect),
        given_(dialect == TraceDialect::scope_paths ? micro_batches.value_or(1) : micro_batches),
        calls_(calls),
        steps_(find_steps(trace, dialect, calls)),
        passes_(trace, models, calls, steps_) {}

  /// `launches` says that the layers launch work on a device, whichever clock is used.
  RankCosts measure(const DeviceTimes* device, const BackwardTimes& backward, const Allocations& blocks,
                    bool launches) {
    identify_calls();
    StepWork work =
        StepWorkMeter(trace_, dialect_, calls_, steps_, device).measure(list_body_calls(), passes_, backward);
    rank_.total_time = work.total;
    if (!blocks.empty()) find_memory(blocks, work, backward, launches);
    collect(work);
    count_steps();
    number_body();
    add_remainder(work, LayerKind::head, -1);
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
      if (part.memory) whole.memory->add(*part.memory);
    }
    add_remainder(work, LayerKind::tail, std::numeric_limits<std::int32_t>::max());
    if (memory_) memory_->complete(rank_);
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
    most_in_run_ = std::max(most_in_run_, run.next + 1);
    return run.next++;
  }

  /// A model may make a new loss module in every call, so the rare ends of one class are one instance.
  Key key_of(const NamedSpan& call, std::int64_t place, std::int64_t rare_calls) const {
    const Label& label = names_.labels[call.label];
    if (label.is_module && label.kind != LayerKind::body && label.calls <= rare_calls) {
      return {label.family, label.wanted, no_label, label.kind == LayerKind::head ? -1 : -2};
    }
    return {label.family, label.index, label.index < 0 || label.is_scope ? call.label : no_label, place};
  }

  /// Finds the instance that each call in the measured steps is of.
  void identify_calls() {
    std::int64_t rare_calls = 1;
    for (const NamedSpan& call : calls_) {
      const Label& label = names_.labels[call.label];
      if (label.kind != LayerKind::body) rare_calls = std::max(rare_calls, label.calls / 2);
      if (call.pass == LayerPass::forward && is_counted(label) && steps_.step_of(call) >= 0)
        ++runs_[call.label].calls;
    }
    const std::vector<std::int32_t> shared = dialect_ == TraceDialect::spans
                                                 ? passes_.number_shared_layers(given_.has_value())
                                                 : std::vector<std::int32_t>(calls_.size());
    instance_of_.resize(calls_.size());
    std::map<LabelId, bool> is_measured;
    std::set<std::string> shared_names;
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
          is_counted(label) && call.pass == LayerPass::forward ? next_in_run(call, step) : shared[number];
      if (std::cmp_greater_equal(place, max_layer_instances)) {
        throw_invalid(
            "{} comes more than {} times in a row; give --micro-batches, or name another layer with --layers",
            quote(label.text), max_layer_instances);
      }
      if (shared[number] == 1) shared_names.insert(names_.name_of(label));
      LayerInstance& instance = *(instance_of_[number] = &instances_[key_of(call, place, rare_calls)]);
      if (instance.label == nullptr || call.pass == LayerPass::forward) instance.label = &label;
      if (call.pass == LayerPass::forward) instance.first = std::min(instance.first, call.start);
    }
    for (const std::string& name : shared_names) {
      rank_.notes.push_back(fmt::format(
          "{} is called several times for one micro-batch, so each call is a layer.", quote(name)));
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

  std::vector<BodyCall> list_body_calls() const {
    std::vector<BodyCall> body;
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      const LayerInstance* const layer = instance_of_[call];
      if (layer == nullptr || calls_[call].pass != LayerPass::forward ||
          layer->label->kind != LayerKind::body)
        continue;
      const LayerInstance* const last = body.empty() ? layer : instance_of_[body.back().call];
      // A trace that begins in the middle of a pass shows its late layers first.
      const bool starts_over =
          last->label->family == layer->label->family && last->label->index > layer->label->index;
      body.push_back({call, last->first < layer->first && !starts_over});
    }
    return body;
  }

  void find_memory(const Allocations& blocks, StepWork& work, const BackwardTimes& backward, bool launches) {
    const Nanos from = steps_.measured.empty() ? calls_.front().start : steps_.measured.front().start;
    if (auto memory = measure_memory(trace_, blocks, work, backward, launches, from)) {
      memory_.emplace(std::move(*memory));
    } else {
      rank_.notes.emplace_back(
          "The trace's memory events show no allocation by the layers on the device that they run on, so it "
          "gives no memory figures.");
    }
  }

  void add_memory(LayerInstance& instance, std::int64_t step, std::size_t place) const {
    if (!memory_) return;
    const LayerMemory& memory = memory_->places[place];
    widen(instance.memory, memory);
    instance.activations.add(step, memory.activations.value_or(0), false);
  }

  void collect(const StepWork& work) {
    const bool merges = dialect_ == TraceDialect::scope_paths;
    std::set<std::string> between;
    for (std::size_t number = 0; number < calls_.size(); ++number) {
      LayerInstance* const instance = instance_of_[number];
      if (instance == nullptr) continue;
      if (work.is_between[number]) {
        between.emplace(names_.name_of(*instance->label));
        continue;
      }
      const NamedSpan& call = calls_[number];
      const std::int64_t step = steps_.step_of(call);
      const auto [time, gradients] = work.calls[number];
      if (call.pass == LayerPass::forward) {
        instance->forward.add(step, time, merges);
        add_memory(*instance, step, number);
      }
      if (call.pass == LayerPass::backward) {
        instance->backward.add(step, time, merges);
      } else if (gradients >= 0) {
        instance->gradients.add(step, gradients, false);
        trains_ = trains_ || instance->label->kind == LayerKind::body;
      }
    }
    for (const std::string& name : between) {
      rank_.notes.push_back(
          fmt::format("Where {} runs between layers, it counts in the layer before it.", quote(name)));
    }
  }

  void add_remainder(const StepWork& work, LayerKind kind, std::int64_t position) {
    LayerInstance instance;
    for (std::size_t number = 0; const StepWork::Remainder& pass : work.remainders) {
      add_memory(instance, pass.step, work.place_of_remainder(number++, kind == LayerKind::head));
      const CallTime& time = kind == LayerKind::head ? pass.before : pass.after;
      instance.forward.add(pass.step, time.forward, false);
      if (trains_) instance.gradients.add(pass.step, std::max(time.backward, 0.0), false);
    }
    if (instance.forward.sum() + instance.gradients.sum() == 0) return;
    MeasuredLayer layer{
        kind == LayerKind::head ? "other operators before the layers" : "other operators after the layers",
        kind, position};
    layer.is_remainder = true;
    rank_.layers.push_back(with_costs(std::move(layer), instance));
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

  /// One figure for each micro-batch, where the calls can be dealt out evenly, or else each step's share.
  std::vector<double> per_micro_batch(const TimeSeries& series) const {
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

  MeasuredLayer with_costs(MeasuredLayer layer, const LayerInstance& instance) {
    const TimeSeries& backward = instance.backward.times.empty() ? instance.gradients : instance.backward;
    rank_.layer_time += instance.forward.sum() + backward.sum();
    layer.forward = rank_.average(per_micro_batch(instance.forward));
    if (!backward.times.empty()) {
      layer.backward = rank_.average(per_micro_batch(backward));
    } else if (trains_) {
      // The layer is frozen, or has no weights. Without a figure, the planner would take twice the forward
      // time.
      layer.backward = 0;
    }
    layer.memory = instance.memory;
    if (layer.memory && layer.memory->activations)
      layer.memory->activations = std::ranges::max(per_micro_batch(instance.activations));
    return layer;
  }

  MeasuredLayer summarise(const LayerInstance& instance, std::int64_t position) {
    return with_costs({names_.name_of(*instance.label), *instance.label->kind, position}, instance);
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

  const Trace& trace_;
  const LabelTable& names_;
  TraceDialect dialect_;
  std::optional<int> given_;
  LayerCalls calls_;
  StepWindows steps_;
  ForwardPasses passes_;
  std::map<Key, LayerInstance> instances_;
  /// By call. Null for those that are not measured.
  std::vector<LayerInstance*> instance_of_;
  /// Autograd ran the backward pass of some body layer.
  bool trains_ = false;
  std::map<LabelId, Run> runs_;
  std::int64_t ends_seen_ = 0;
  std::int64_t most_in_run_ = 0;
  /// How many micro-batches went through the layers, and how many of them are still to be dropped as warm-up.
  std::int64_t trips_ = 1;
  std::int64_t early_trips_ = 0;
  std::optional<StepMemory> memory_;
  RankCosts rank_;
};

std::string name_dialect(const Trace& trace, TraceDialect dialect, const NamedSpan& call) {
  if (dialect == TraceDialect::scope_layer) return "Ascend Scope Layer";
  if (dialect == TraceDialect::scope_paths) return "MindSpore scope paths";
  return trace.names.labels[call.label].is_module ? std::string(modules_dialect) : "annotations";
}

}  // namespace

std::vector<RankCosts> measure_layers(Trace& trace, TraceDialect dialect,
                                      const pipeline::AnalysisOptions& options) {
  const bool is_ascend = dialect != TraceDialect::spans;
  keep_layer_calls(trace, dialect);
  const auto process_of = [&](const NamedSpan& span) { return trace.process_of(span.thread); };
  sort_steps(trace);
  const DeviceTimes device(trace);
  const BackwardTimes backward(trace);
  const CallIndex models(trace.outer_modules);
  const AllocationTable allocations(trace);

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
    const Allocations blocks = is_ascend ? Allocations() : allocations.of_process(process_of(calls.front()));
    RankCosts rank = ProcessMeter(trace, dialect, options.micro_batches, models, calls)
                         .measure(launches, backward, blocks, has_device);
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
