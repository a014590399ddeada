#include <collectives/analyze.h>
#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <cstdio>
#include <memory>
#include <utility>

#include "base/clock.h"
#include "base/errors.h"
#include "base/text.h"
#include "commands.h"

namespace collectives::tools {
namespace {

struct AnalyzeFlags {
  std::vector<std::string> paths;
  pipeline::AnalysisOptions options;
  std::optional<std::string> micro_batches;
  std::optional<std::string> clock;
  bool json = false;
};

/// Silent for small traces. A terminal gets one line that is redrawn, and a log a line for each tenth.
class ReadingProgress {
 public:
  ReadingProgress() = default;
  ReadingProgress(const ReadingProgress&) = delete;
  ReadingProgress& operator=(const ReadingProgress&) = delete;
  ~ReadingProgress() {
    if (on_terminal_ && shown_ >= 0) (void)std::fputs("\r\033[K", stderr);
  }

  void show(std::uint64_t done, std::uint64_t total) {
    constexpr std::uint64_t small = 50'000'000;
    if (total == 0 || (total < small && detail::Clock::now() < start_ + std::chrono::seconds(1))) return;
    const auto percent = static_cast<int>(done * 100 / total);
    const int mark = on_terminal_ ? percent : percent / 10;
    if (std::exchange(shown_, mark) == mark) return;
    const std::string text = fmt::format("reading traces: {}% of {} MB", percent, total / 1'000'000);
    on_terminal_ ? (void)std::fprintf(stderr, "\r%s\033[K", text.c_str()) : say(text);
  }

 private:
  bool on_terminal_ = ::isatty(STDERR_FILENO) == 1;
  detail::TimePoint start_ = detail::Clock::now();
  int shown_ = -1;
};

std::string describe_counts(const pipeline::Analysis& analysis) {
  return fmt::format(
      "Clock:    {}\nRanks:    {}\nSteps:    {} measured, {} dropped as warm-up; {} micro-batch(es) in each\n"
      "Outliers: {} of {} times left out\n",
      analysis.clock == pipeline::TraceClock::device ? "device" : "host", analysis.ranks, analysis.steps,
      analysis.warm_up_steps, analysis.micro_batches, analysis.outliers,
      analysis.samples + analysis.outliers);
}

/// A trace's names may hold a terminal's control characters.
std::string printable_name(const pipeline::LayerCost& layer) {
  const std::string name = detail::quote(layer.name);
  return name.substr(1, name.size() - 2);
}

std::string describe_costs(const pipeline::LayerCosts& costs) {
  constexpr auto kinds = std::to_array<std::string_view>({"head", "body", "tail"});
  const auto row = [](std::string_view kind, std::string_view count, std::string_view forward,
                      std::string_view backward, std::string_view bytes, std::string_view name) {
    return fmt::format("{:<4} {:>6} {:>11} {:>11} {:>12}  {}\n", kind, count, forward, backward, bytes, name);
  };
  const auto time = [](std::optional<double> value) { return value ? fmt::format("{:.4f}", *value) : "-"; };
  std::string text = row("kind", "layers", "forward ms", "backward ms", "output bytes", "name");
  for (int number = 0; const pipeline::LayerCost& layer : costs.layers) {
    text +=
        row(kinds.at(static_cast<std::size_t>(layer.kind)), std::to_string(layer.count),
            time(layer.forward_time), time(layer.backward_time),
            layer.output_bytes > 0 ? fmt::format("{:.0f}", layer.output_bytes) : "-", printable_name(layer));
    if (layer.kind != pipeline::LayerKind::body) continue;
    for (int index = 0; layer.count > 1 && index < layer.count; ++index) {
      text += row("", "", time(layer.forward_times[index]),
                  layer.backward_times.empty() ? "-" : time(layer.backward_times[index]), "",
                  fmt::format("  layer {}", number + index));
    }
    number += layer.count;
  }
  return text;
}

/// Empty if the traces show no memory.
std::string describe_memory(const pipeline::Analysis& analysis) {
  const auto has_memory = [](const pipeline::LayerCost& layer) {
    return layer.parameter_memory || layer.activation_memory;
  };
  if (std::ranges::none_of(analysis.costs.layers, has_memory)) return "";
  constexpr std::string_view row = "{:>6} {:>13} {:>14} {:>13}  {}\n";
  const auto size = [](std::optional<double> value) { return value ? fmt::format("{:.3f}", *value) : "-"; };
  std::string text =
      "\n" + fmt::format(row, "layers", "parameters MB", "activations MB", "recomputed MB", "name");
  for (const pipeline::LayerCost& layer : analysis.costs.layers) {
    const auto full = layer.recompute.find(pipeline::Recompute::full);
    text += fmt::format(row, layer.count, size(layer.parameter_memory), size(layer.activation_memory),
                        full == layer.recompute.end() ? "-" : size(full->second.activation_memory),
                        printable_name(layer));
  }
  return text + fmt::format("Each stage needs {:.3f} MB more, such as for temporary tensors.\n",
                            analysis.costs.working_memory);
}

void analyze(AnalyzeFlags& flags) {
  if (flags.micro_batches) {
    flags.options.micro_batches =
        detail::parse_in_range("--micro-batches", *flags.micro_batches, 1, 1'000'000);
  }
  if (flags.clock) {
    constexpr auto clocks = std::to_array<std::string_view>({"host", "device"});
    flags.options.clock =
        static_cast<pipeline::TraceClock>(detail::parse_choice("--clock", *flags.clock, clocks));
  }
  const pipeline::Analysis analysis = [&] {
    ReadingProgress progress;
    flags.options.on_progress = [&](std::uint64_t done, std::uint64_t total) { progress.show(done, total); };
    return pipeline::analyze_traces(flags.paths, flags.options);
  }();

  std::string text;
  if (flags.json) {
    // The file usually goes where nobody reads it.
    say(fmt::format("{} clock; {} step(s) after {} of warm-up; {} outlier(s) left out",
                    analysis.clock == pipeline::TraceClock::device ? "device" : "host", analysis.steps,
                    analysis.warm_up_steps, analysis.outliers));
    for (const std::string& note : analysis.notes) say(note);
    text = pipeline::to_json(analysis.costs);
  } else {
    text = describe_counts(analysis) + "\n" + describe_costs(analysis.costs) + describe_memory(analysis);
    if (!analysis.notes.empty()) text += "\n";
    for (const std::string& note : analysis.notes) text += note + "\n";
  }
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    detail::throw_errno("write the result");
  }
}

}  // namespace

void add_analyze_command(CLI::App& app) {
  const auto flags = std::make_shared<AnalyzeFlags>();
  CLI::App& command = *app.add_subcommand("analyze", "Turn Chrome-format traces into layer costs");
  command.add_option("TRACE_OR_FOLDER", flags->paths, "Traces of one or many ranks")
      ->required()
      ->type_name("");
  const auto add_names = [&](const char* flag, std::vector<std::string>& names, const char* help) {
    command.add_option(flag, names, help)->type_name("NAME")->allow_extra_args(false);
  };
  add_names("--layers", flags->options.layers, "The repeated layer; once for each kind (default: found)");
  add_names("--head", flags->options.head, "What comes before the layers; may be repeated (default: found)");
  add_names("--tail", flags->options.tail, "What comes after them; may be repeated (default: found)");
  command
      .add_option("--model-layers", flags->options.model_layers, "Take the names from a model_layers.json")
      ->type_name("FILE");
  command.add_option("--model", flags->options.model, "Which of that file's models")->type_name("NAME");
  command
      .add_option("--micro-batches", flags->micro_batches,
                  "In one step (default: one for each call of a layer)")
      ->type_name("M");
  command.add_option("--clock", flags->clock, "Default: device, where the trace has it")
      ->type_name("host|device");
  command.add_flag("--json", flags->json, "Print a layer-cost file, for collectives plan");
  command.callback([flags] { analyze(*flags); });
}

}  // namespace collectives::tools
