// The spans of our own pipelines, which say what they are. docs/tracing.md lists them.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "planner/analyze/labels.h"
#include "planner/analyze/rank_costs.h"

namespace collectives::detail {

class RecordedSpans {
 public:
  static bool is_ours(const TraceEvent& event);
  /// Throws BadEvent.
  void add(const TraceEvent& event, std::uint16_t process, Nanos duration);

  bool has_layers() const;
  /// One entry for each process. Wanted names say what kind a layer is, in place of its span. Throws
  /// invalid_argument if a clock was asked for that is not there.
  std::vector<RankCosts> measure(std::span<const WantedName> wanted,
                                 std::optional<pipeline::TraceClock> clock) const;

 private:
  /// A step and a micro-batch.
  using Trip = std::pair<std::int64_t, std::int64_t>;

  struct Call {
    Trip trip;
    Nanos duration = 0;
  };

  struct Layer {
    std::string name;
    pipeline::LayerKind kind = pipeline::LayerKind::body;
    /// By TraceClock, and then forward, backward and backward_weights.
    std::array<std::array<std::deque<Call>, 3>, 2> calls{};
    /// How often it put out how many bytes.
    std::map<std::int64_t, std::int64_t> sizes{};
  };

  /// The size of what a trip carried, as seen by the most telling witness.
  struct Load {
    std::int64_t bytes = 0;
    std::int64_t witness = 0;
  };

  struct Process {
    std::int64_t stage = 0;
    std::map<std::int64_t, Layer> layers;
    std::map<Trip, Load> loads;
    std::int64_t stage_passes = 0;
    std::int64_t recomputed = 0;
    bool sends_activations = false;
    bool sends_results = false;
  };

  static void note_load(Process& process, Trip trip, Load load);
  static std::vector<Trip> choose_trips(const Process& process, RankCosts& rank,
                                        std::optional<double>& bytes);

  std::map<std::uint16_t, Process> processes_;
};

}  // namespace collectives::detail
