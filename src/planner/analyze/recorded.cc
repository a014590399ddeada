#include "planner/analyze/recorded.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

/// The earliest layer's output says most about a micro-batch's size, and a transfer least.
constexpr std::int64_t transfer_witness = std::numeric_limits<std::int64_t>::max();

/// In the order of Layer::calls.
constexpr auto timed_passes = std::to_array<std::string_view>({"forward", "backward", "backward_weights"});

std::size_t timed_pass_of(std::string_view category) {
  return std::ranges::find(timed_passes, category) - timed_passes.begin();
}

std::int64_t read_span_argument(std::string_view field, std::string_view text) {
  if (const auto number = parse_integer(text)) return *number;
  throw BadEvent(
      fmt::format("this span's \"{}\" is {}, but must be an integer", field, quote(text.substr(0, 40))));
}

std::string_view without_gpu(std::string_view category) {
  return category.substr(category.starts_with("gpu_") ? 4 : 0);
}

/// Of equally common keys, the smallest.
std::pair<std::int64_t, std::int64_t> most_common(const std::map<std::int64_t, std::int64_t>& counts) {
  return *std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
}

/// A stage that shares its core is slow, though only in the calls that were interrupted. Which of its many
/// body layers those hit is chance, so all are stretched alike. `whole` has the layers' means with outliers.
void count_stalls(RankCosts& rank, const std::vector<MeasuredLayer>& whole) {
  const double share = rank.stalled_share();
  // Fewer may be a passing disturbance, which says nothing about the next run.
  if (share == 0 || rank.outliers < 8) return;
  const auto body_time = [](const std::vector<MeasuredLayer>& layers) {
    double sum = 0;
    for (const MeasuredLayer& layer : layers) {
      if (layer.kind == pipeline::LayerKind::body) sum += layer.forward + layer.backward.value_or(0);
    }
    return sum;
  };
  const double stretch = body_time(rank.layers) > 0 ? body_time(whole) / body_time(rank.layers) : 1;
  for (std::size_t index = 0; index < whole.size(); ++index) {
    MeasuredLayer& layer = rank.layers[index];
    if (layer.kind == pipeline::LayerKind::body) {
      layer.forward *= stretch;
      if (layer.backward) *layer.backward *= stretch;
      layer.backward_weights *= stretch;
    } else {
      layer = whole[index];
    }
  }
  rank.notes.push_back(
      fmt::format("Stalls took {:.0f}% of stage {}'s time, as on a shared core. They count in its costs.",
                  100 * share, rank.stage.value_or(0)));
  rank.samples += std::exchange(rank.outliers, 0);
  rank.sample_time += std::exchange(rank.outlier_time, 0);
}

}  // namespace

bool RecordedSpans::is_ours(const TraceEvent& event) {
  const std::string_view category = without_gpu(event.cat);
  if (event.step.empty() || event.micro_batch.empty()) return false;
  if (category == "stage" || category == "transfer") return true;
  return !event.layer.empty() && (timed_pass_of(category) < timed_passes.size() || category == "recompute");
}

void RecordedSpans::note_load(Process& process, Trip trip, Load load) {
  Load& known = process.loads.try_emplace(process.loads.end(), trip, load)->second;
  if (load.witness < known.witness) known = load;
}

void RecordedSpans::add(const TraceEvent& event, std::uint16_t process_id, Nanos duration) {
  if (duration < 0) throw BadEvent("this span's \"dur\" is negative");
  Process& process = processes_[process_id];
  process.stage = read_span_argument("stage", event.stage);
  const Trip trip{read_span_argument("step", event.step),
                  read_span_argument("micro_batch", event.micro_batch)};
  const std::optional<std::int64_t> bytes = parse_integer(event.bytes);
  const std::string_view category = without_gpu(event.cat);
  const bool on_gpu = category.size() != event.cat.size();
  if (event.cat == "stage" && event.name == "forward" && event.chunk == "0") ++process.stage_passes;
  if (event.cat == "recompute") ++process.recomputed;
  if (event.cat == "transfer" && bytes >= 0 && event.name.ends_with("activations")) {
    note_load(process, trip, {*bytes, transfer_witness});
  }
  process.sends_activations |= event.cat == "transfer" && event.name == "send activations";
  process.sends_results |= event.cat == "transfer" && event.name == "send result";
  const std::size_t pass = timed_pass_of(category);
  if (pass == timed_passes.size()) return;

  const std::int64_t index = read_span_argument("layer", event.layer);
  if (index < 0 || std::cmp_greater_equal(index, max_layer_instances)) {
    throw BadEvent(
        fmt::format("this span's \"layer\" is {}, but must be from 0 to {}", index, max_layer_instances - 1));
  }
  const auto kind = event.kind == "head"   ? pipeline::LayerKind::head
                    : event.kind == "tail" ? pipeline::LayerKind::tail
                                           : pipeline::LayerKind::body;
  const std::string_view name = event.name.substr(0, max_name_bytes);
  auto found = process.layers.find(index);
  if (found == process.layers.end())
    found = process.layers.emplace(index, Layer{std::string(name), kind}).first;
  Layer& layer = found->second;
  if (layer.name != name) {
    throw BadEvent(fmt::format("layer {} is {} here, but was {}; trace one model at a time", index,
                               quote(name), quote(layer.name)));
  }
  layer.calls.at(on_gpu).at(pass).push_back({trip, duration});
  if (event.cat == "forward" && bytes >= 0) {
    ++layer.sizes[*bytes];
    note_load(process, trip, {*bytes, index});
  }
}

bool RecordedSpans::has_layers() const {
  return std::ranges::any_of(processes_, [](const auto& entry) { return !entry.second.layers.empty(); });
}

/// The trips to measure, sorted: those of the most common size, after the warm-up.
std::vector<RecordedSpans::Trip> RecordedSpans::choose_trips(const Process& process, RankCosts& rank,
                                                             std::optional<double>& bytes) {
  std::vector<Trip> trips;
  for (const auto& [index, layer] : process.layers) {
    const auto known = std::ssize(trips);
    for (const auto& passes : layer.calls) {
      for (const Call& call : passes[0]) {
        if (!std::binary_search(trips.begin(), trips.begin() + known, call.trip)) trips.push_back(call.trip);
      }
    }
    if (std::ssize(trips) == known) continue;
    std::ranges::sort(trips);
    trips.erase(std::ranges::unique(trips).begin(), trips.end());
  }
  const auto size_of = [&](const Trip& trip) {
    const auto load = process.loads.find(trip);
    return load == process.loads.end() ? -1 : load->second.bytes;
  };
  std::map<std::int64_t, std::int64_t> sizes;
  for (const Trip& trip : trips) ++sizes[size_of(trip)];
  if (sizes.empty()) return trips;

  // Prompt chunks and decode steps must not be mixed. Where no size is common, as with sequences of any
  // length, the mean of all is what a step costs.
  const auto [common, count] = most_common(sizes);
  if (sizes.size() > 1 && count > 1 && 4 * count >= std::ssize(trips)) {
    rank.notes.push_back(
        fmt::format("Micro-batches differ in size. Measured the {} of {} that have the most common "
                    "one, {} bytes.",
                    count, trips.size(), common));
    std::erase_if(trips, [&, wanted = common](const Trip& trip) { return size_of(trip) != wanted; });
  }
  if (common >= 0) {
    bytes = static_cast<double>(common);
  } else {
    rank.notes.emplace_back(
        "The trace shows no sizes, so output bytes are unknown and all micro-batches count alike.");
  }

  std::vector<std::int64_t> steps;
  for (std::int64_t in_step = 0; const Trip& trip : trips) {
    if (steps.empty() || steps.back() != trip.first) {
      steps.push_back(trip.first);
      in_step = 0;
    }
    rank.micro_batches = std::max(rank.micro_batches, ++in_step);
  }
  rank.warm_up_steps = count_warm_up_steps(std::ssize(steps));
  rank.steps = std::ssize(steps) - rank.warm_up_steps;
  std::erase_if(trips, [&](const Trip& trip) { return trip.first < steps[rank.warm_up_steps]; });
  return trips;
}

std::vector<RankCosts> RecordedSpans::measure(std::span<const WantedName> wanted,
                                              std::optional<pipeline::TraceClock> clock) const {
  using pipeline::TraceClock;
  std::vector<RankCosts> ranks;
  for (const auto& [id, process] : processes_) {
    if (process.layers.empty()) continue;
    const auto& first_calls = process.layers.begin()->second.calls;
    const bool has_device = !first_calls[1][0].empty();
    if (clock == TraceClock::device && !has_device) {
      throw_invalid("stage {} has no device times; use --clock host, or leave the flag out", process.stage);
    }
    RankCosts rank{.dialect = "collectives",
                   .stage = process.stage,
                   .clock = clock.value_or(has_device ? TraceClock::device : TraceClock::host),
                   .recomputed = process.recomputed};
    rank.has_next_stage = process.sends_activations && !process.sends_results;
    std::optional<double> carried;
    const std::vector<Trip> trips = choose_trips(process, rank, carried);
    std::vector<MeasuredLayer> with_outliers;
    for (const auto& [index, layer] : process.layers) {
      std::array<std::vector<double>, timed_passes.size()> times;
      for (std::size_t pass = 0; pass < times.size(); ++pass) {
        for (const Call& call : layer.calls.at(rank.clock == TraceClock::device).at(pass)) {
          if (std::ranges::binary_search(trips, call.trip))
            times.at(pass).push_back(static_cast<double>(call.duration));
        }
      }
      if (times[0].empty()) continue;
      const auto named = std::ranges::find(wanted, layer.name, &WantedName::name);
      MeasuredLayer measured{layer.name, named != wanted.end() ? named->kind : layer.kind, index};
      // A transfer shows only what crosses between stages, which has to stand for the layers inside them too.
      if (measured.kind != pipeline::LayerKind::tail) measured.output_bytes = carried;
      if (!layer.sizes.empty()) measured.output_bytes = static_cast<double>(most_common(layer.sizes).first);
      const auto timed_by = [&](const auto& mean) {
        measured.forward = mean(times[0]);
        if (times[1].empty()) return measured;
        measured.backward_weights = times[2].empty() ? 0 : mean(times[2]);
        measured.backward = mean(times[1]) + measured.backward_weights;
        return measured;
      };
      rank.layers.push_back(timed_by([&](const std::vector<double>& pass) { return rank.average(pass); }));
      with_outliers.push_back(timed_by(mean_in_ms));
    }
    // Otherwise the long calls may just be larger micro-batches.
    const auto is_usual = [&, &loads = process.loads](const Trip& trip) {
      const auto load = loads.find(trip);
      return load != loads.end() && static_cast<double>(load->second.bytes) == carried;
    };
    if (std::ranges::all_of(trips, is_usual)) count_stalls(rank, with_outliers);
    if (has_device && process.stage_passes > 2 * std::ssize(first_calls[0][0])) {
      rank.notes.emplace_back(
          "Most micro-batches have no layer spans, as happens inside CUDA graphs. The costs are those of the "
          "rest.");
    }
    if (!rank.layers.empty()) ranks.push_back(std::move(rank));
  }
  return ranks;
}

}  // namespace collectives::detail
