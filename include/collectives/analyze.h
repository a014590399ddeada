// Layer costs from Chrome-format traces. Link to collectives::pipeline. docs/analyze.md has the rules.
#pragma once

#include <collectives/layer_costs.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace collectives::pipeline {

enum class TraceClock { host, device };

struct AnalysisOptions {
  /// Names to look for. An empty list is taken from `model_layers`, or else found in the trace.
  std::vector<std::string> layers{};
  std::vector<std::string> head{};
  std::vector<std::string> tail{};
  /// The path of a model_layers.json. The default is one that lies among the traces.
  std::string model_layers{};
  /// Which of that file's models, if it has several.
  std::string model{};
  /// In one step. By default each call of a layer is one micro-batch.
  std::optional<int> micro_batches{};
  /// The default is the device's, on each rank that has it.
  std::optional<TraceClock> clock{};
  /// Called often, on the caller's thread, with bytes of the files as they are stored.
  std::function<void(std::uint64_t done, std::uint64_t total)> on_progress{};
};

struct Analysis {
  LayerCosts costs;
  /// The device's if any rank was timed on it.
  TraceClock clock = TraceClock::host;
  int ranks = 0;
  /// The most on any rank. `steps` were measured, and `warm_up_steps` came before them.
  std::int64_t steps = 0;
  std::int64_t warm_up_steps = 0;
  std::int64_t micro_batches = 0;
  /// The times that went into the costs, and those left out as far too long.
  std::int64_t samples = 0;
  std::int64_t outliers = 0;
  /// Sentences for people: what was chosen, assumed and left out.
  std::vector<std::string> notes;
  /// The share of the steps' computing that is in no layer's cost, such as the optimizer's, from 0 to 1.
  double left_out = 0;
};

/// Reads trace files, and folders of them. A broken file, a name that matches nothing, traces without
/// layers and traces of different runs that disagree are invalid_argument.
Analysis analyze_traces(const std::vector<std::string>& paths, const AnalysisOptions& options = {});

}  // namespace collectives::pipeline
