#include <collectives/analyze.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "planner/analyze/files.h"
#include "planner/analyze/join.h"
#include "planner/analyze/measure.h"
#include "planner/analyze/names.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;
using pipeline::TraceClock;

/// All that is kept of a file, so that memory does not grow with their number.
struct FileFindings {
  bool is_trace = false;
  std::vector<RankCosts> ranks;
  LayerChoice choice;
  std::vector<std::string> notes;
};

std::string quote_all(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + quote(name);
  return text;
}

class TraceAnalyzer {
 public:
  TraceAnalyzer(const std::vector<std::string>& paths, const pipeline::AnalysisOptions& options)
      : options_(options), paths_(list_trace_files(paths)) {
    const std::string& model_layers =
        options.model_layers.empty() ? paths_.model_layers : options.model_layers;
    wanted_ = gather_wanted_names(options, model_layers);
    if (!model_layers.empty())
      result_.notes.push_back(fmt::format("Read the layers' names in {}.", model_layers));
    for (const TracePath& trace : paths_.traces) total_bytes_ += trace.bytes;
  }

  pipeline::Analysis run(const std::string& first_path) {
    for (const TracePath& trace : paths_.traces) files_.push_back(read(trace, {}));
    if (std::ranges::none_of(files_, &FileFindings::is_trace)) {
      throw_invalid("there is no trace in {}", first_path);
    }
    agree_on_body();
    std::vector<RankCosts> ranks;
    for (FileFindings& file : files_) std::ranges::move(file.ranks, std::back_inserter(ranks));
    check_names(ranks);
    note_choices(ranks);
    summarise(ranks);
    note_left_out(ranks);
    note_busy_rank(ranks);
    const std::optional<double> working_bytes =
        std::ranges::max_element(ranks, {}, &RankCosts::working_memory)->working_memory;
    result_.costs = join_ranks(std::move(ranks), wanted_.names, result_.notes);
    result_.costs.name = wanted_.model;
    result_.costs.working_memory = working_bytes.value_or(0) / bytes_per_mb;
    std::set<std::string> said;
    std::erase_if(result_.notes, [&](const std::string& note) { return !said.insert(note).second; });
    result_.costs.analysis = describe_analysis();
    return std::move(result_);
  }

 private:
  FileFindings read(const TracePath& path, const std::vector<std::string>& body) {
    Trace trace(wanted_.names);
    load_trace(path.path, trace, [&](std::uint64_t done) {
      if (options_.on_progress) options_.on_progress(done_bytes_ + std::min(done, path.bytes), total_bytes_);
    });
    done_bytes_ += path.bytes;
    FileFindings file;
    if (!trace.file.not_a_trace.empty()) {
      if (!path.was_found) throw_invalid("{} is not a trace: {}", path.path, trace.file.not_a_trace);
      file.notes.push_back(fmt::format("Skipped {}: {}.", path.path, trace.file.not_a_trace));
      return file;
    }
    file.is_trace = true;
    try {
      measure(trace, body, file);
    } catch (const Error& error) {
      throw_invalid("{}: {}", path.path, error.what());
    }
    for (RankCosts& rank : file.ranks) {
      rank.path = path.path;
      rank.rank = trace.file.rank.value_or(0);
      rank.has_rank = trace.file.rank && file.ranks.size() == 1;
    }
    const auto note = [&](bool applies, std::string_view text) {
      if (applies) file.notes.push_back(fmt::format("{} {}.", path.path, text));
    };
    note(trace.file.is_open_ended, "has no closing bracket, and is read as far as it goes");
    note(trace.unclosed_spans > 0,
         fmt::format("has {} span(s) without an end, which are left out", trace.unclosed_spans));
    note(trace.names.overflowed,
         "has too many names or spans to keep all; those given by flags are always kept");
    note(trace.memory.unreadable > 0,
         fmt::format(
             "gives no memory figures, because {} of its \"[memory]\" events lack a valid ts, Bytes, Addr, "
             "Device Type or Device Id",
             trace.memory.unreadable));
    note(file.ranks.empty(), "has none of the layers");
    return file;
  }

  void measure(Trace& trace, const std::vector<std::string>& body, FileFindings& file) {
    if (trace.recorded.has_layers()) {
      file.ranks = trace.recorded.measure(wanted_.names, options_.clock);
      for (const RankCosts& rank : file.ranks) {
        for (const MeasuredLayer& layer : rank.layers) likely_.add(layer.name, layer.forward * 1e6);
        if (options_.micro_batches && *options_.micro_batches != rank.micro_batches) {
          file.notes.emplace_back("The spans name their micro-batches, so --micro-batches is not used.");
        }
      }
      return;
    }
    const TraceDialect dialect = arrange_spans(trace);
    likely_.add(trace);
    file.choice = choose_layers(trace.names, body);
    for (const Label& label : trace.names.labels) {
      if (label.wanted >= 0) matched_.insert(wanted_.names[label.wanted].name);
    }
    file.ranks = measure_layers(trace, dialect, options_);
  }

  /// A stage that holds no block may offer something else that repeats. It is read again with the others'
  /// names.
  void agree_on_body() {
    std::set<std::string> names;
    for (const FileFindings& file : files_) {
      if (file.choice.is_plausible)
        names.insert(file.choice.found_body.begin(), file.choice.found_body.end());
    }
    for (std::size_t index = 0; index < files_.size() && !names.empty(); ++index) {
      if (files_[index].choice.is_plausible || files_[index].choice.found_body.empty()) continue;
      total_bytes_ += paths_.traces[index].bytes;
      files_[index] = read(paths_.traces[index], {names.begin(), names.end()});
    }
  }

  void check_names(const std::vector<RankCosts>& ranks) const {
    const auto has_layer = [&](const auto& test) {
      return std::ranges::any_of(
          ranks, [&](const RankCosts& rank) { return std::ranges::any_of(rank.layers, test); });
    };
    for (const WantedName& wanted : wanted_.names) {
      if (has_layer([&](const MeasuredLayer& layer) { return layer.name == wanted.name; })) continue;
      throw_invalid(
          "{} from {} matches {}{}{}", quote(wanted.name), wanted.source,
          matched_.contains(wanted.name)
              ? "no forward pass of its own: its spans lie inside or around other layers, in a backward "
                "pass or outside the measured steps, or have no end"
              : "nothing in the traces",
          likely_.advise_recording(), likely_.describe(wanted.name));
    }
    if (!has_layer([](const MeasuredLayer& layer) { return layer.kind == LayerKind::body; })) {
      const std::string advice = likely_.advise_recording();
      const std::string names = likely_.describe("");
      throw_invalid("found no repeated block in the traces{}{}{}", advice,
                    advice.empty()  ? "; name the layers with --layers"
                    : names.empty() ? ""
                                    : "\nOr name the layers with --layers",
                    names);
    }
  }

  void note_choices(const std::vector<RankCosts>& ranks) {
    std::set<std::pair<LayerKind, std::string>> measured;
    for (const RankCosts& rank : ranks) {
      for (const MeasuredLayer& layer : rank.layers) measured.emplace(layer.kind, layer.name);
    }
    const auto note = [&](std::vector<std::string> LayerChoice::* list, LayerKind kind, const char* what,
                          const char* flag) {
      std::set<std::string> names;
      for (const FileFindings& file : files_)
        names.insert((file.choice.*list).begin(), (file.choice.*list).end());
      std::erase_if(names, [&](const std::string& name) { return !measured.contains({kind, name}); });
      if (names.empty()) return;
      result_.notes.push_back(
          fmt::format("Chose {} as the {}; {} overrides that.", quote_all(names), what, flag));
    };
    note(&LayerChoice::found_body, LayerKind::body, "repeated block", "--layers");
    note(&LayerChoice::found_head, LayerKind::head, "head", "--head");
    note(&LayerChoice::found_tail, LayerKind::tail, "tail", "--tail");
    for (const FileFindings& file : files_) std::ranges::copy(file.notes, std::back_inserter(result_.notes));
  }

  void summarise(const std::vector<RankCosts>& ranks) {
    std::int64_t recomputed = 0;
    std::set<std::string> dialects;
    for (const RankCosts& rank : ranks) {
      dialects.insert(rank.dialect);
      result_.steps = std::max(result_.steps, rank.steps);
      result_.warm_up_steps = std::max(result_.warm_up_steps, rank.warm_up_steps);
      result_.micro_batches = std::max(result_.micro_batches, rank.micro_batches);
      result_.samples += rank.samples;
      result_.outliers += rank.outliers;
      recomputed += rank.recomputed;
      std::ranges::copy(rank.notes, std::back_inserter(result_.notes));
    }
    if (dialects.contains("collectives") && dialects.size() > 1) {
      throw_invalid("the traces mix a collectives pipeline's with other kinds; analyze one model at a time");
    }
    dialect_ = fmt::format("{}", fmt::join(dialects, ", "));
    std::set<std::int64_t> numbers;
    result_.ranks = static_cast<int>(std::ranges::count_if(
        ranks, [&](const RankCosts& rank) { return !rank.has_rank || numbers.insert(rank.rank).second; }));
    const auto on_device = std::ranges::count(ranks, TraceClock::device, &RankCosts::clock);
    result_.clock = on_device > 0 ? TraceClock::device : TraceClock::host;
    if (on_device > 0 && on_device < std::ssize(ranks)) {
      result_.notes.push_back(fmt::format("{} rank(s) have no device times, and are timed on the host.",
                                          std::ssize(ranks) - on_device));
    }
    if (recomputed > 0) {
      result_.notes.push_back(fmt::format(
          "Left {} recomputed span(s) out of both the forward and the backward times.", recomputed));
    }
  }

  void note_left_out(const std::vector<RankCosts>& ranks) {
    double total = 0;
    double left = 0;
    for (const RankCosts& rank : ranks) {
      total += rank.total_time;
      left += std::max(rank.total_time - rank.layer_time, 0.0);
    }
    if (total > 0) result_.left_out = std::round(1000 * left / total) / 1000;
    if (result_.left_out == 0) return;
    result_.notes.push_back(
        fmt::format("Left out {:.1f}% of a step's computing, which is in no layer. If that is more than the "
                    "optimizer and "
                    "recomputing take, name the rest with --head, --layers or --tail.",
                    100 * result_.left_out));
  }

  /// A rank that shares its core is slow, but only in the calls that were interrupted.
  void note_busy_rank(const std::vector<RankCosts>& ranks) {
    const RankCosts& worst = *std::ranges::max_element(ranks, {}, &RankCosts::stalled_share);
    if (worst.stalled_share() == 0) return;
    result_.notes.push_back(fmt::format(
        "Outliers took {:.0f}% of the time in {}, so that rank is slower than its costs say. Was it busy?",
        100 * worst.stalled_share(), worst.path));
  }

  std::string describe_analysis() const {
    const nlohmann::json analysis = {{"dialect", dialect_},
                                     {"clock", result_.clock == TraceClock::device ? "device" : "host"},
                                     {"ranks", result_.ranks},
                                     {"steps", result_.steps},
                                     {"warm_up_steps", result_.warm_up_steps},
                                     {"micro_batches", result_.micro_batches},
                                     {"samples", result_.samples},
                                     {"outliers", result_.outliers},
                                     {"left_out", result_.left_out},
                                     {"notes", result_.notes}};
    return analysis.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  const pipeline::AnalysisOptions& options_;
  TracePaths paths_;
  WantedNames wanted_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::vector<FileFindings> files_;
  LikelyNames likely_;
  std::set<std::string> matched_;
  std::string dialect_;
  pipeline::Analysis result_;
};

}  // namespace
}  // namespace collectives::detail

namespace collectives::pipeline {

Analysis analyze_traces(const std::vector<std::string>& paths, const AnalysisOptions& options) {
  if (paths.empty()) detail::throw_invalid("there is no trace to analyze");
  if (options.micro_batches.value_or(1) < 1) {
    detail::throw_invalid("micro_batches is {}, but must be at least 1", *options.micro_batches);
  }
  return detail::TraceAnalyzer(paths, options).run(paths.front());
}

}  // namespace collectives::pipeline
