#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <memory>

#include "base/errors.h"
#include "base/fd.h"
#include "base/text.h"
#include "commands.h"
#include "pipeline/counts.h"
#include "plan_output.h"
#include "planner/cost_fields.h"
#include "planner/wording.h"

namespace collectives::tools {
namespace {

using PlanFlag = std::optional<std::string>;

struct PlanFlags {
  std::string costs;
  PlanFlag stages;
  PlanFlag micro_batches;
  PlanFlag schedule;
  PlanFlag chunks;
  PlanFlag objective;
  PlanFlag memory_limit;
  PlanFlag speeds;
  PlanFlag link_latency;
  PlanFlag link_bandwidth;
  PlanFlag split;
  PlanFlag format;
  PlanFlag svg;
  PlanFlag output;
  bool json = false;
};

constexpr auto objective_names = std::to_array<std::string_view>({"throughput", "latency"});
constexpr auto export_names = std::to_array<std::string_view>({"vllm", "mindformers"});

std::vector<std::string> comma_separated(const std::string& list) {
  std::vector<std::string> items(1);
  for (const char letter : list) {
    if (letter == ',') {
      items.emplace_back();
    } else if (letter != ' ' || !items.back().empty()) {
      items.back() += letter;
    }
  }
  return items;
}

int plan_count(std::string_view flag, const PlanFlag& text, int otherwise) {
  return text ? static_cast<int>(detail::parse_in_range(flag, *text, 1, detail::largest_plan_count))
              : otherwise;
}

/// Gives `field` of every stage its value from a list, or all of them the only one.
template <class Field>
void set_for_stages(std::vector<pipeline::StageHardware>& stages, Field pipeline::StageHardware::* field,
                    std::string_view flag, const PlanFlag& list, void (*check)(std::string_view, double)) {
  if (!list) return;
  const std::vector<std::string> items = comma_separated(*list);
  const auto is_digit_group = [](const std::string& item) {
    return item.size() == 3 && item[0] == '0' && detail::parse_integer(item);
  };
  if (std::ranges::any_of(items, is_digit_group)) {
    detail::throw_invalid("{} is {}, but commas separate stages; write it without a thousands separator",
                          flag, detail::quote(*list));
  }
  if (items.size() != 1 && items.size() != stages.size()) {
    detail::throw_invalid("{} has {} values, but must have one, or one for each of the {} stages", flag,
                          items.size(), stages.size());
  }
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    const std::string& item = items[stage % items.size()];
    double value = 0;
    const auto [end, error] = std::from_chars(item.data(), item.data() + item.size(), value);
    if (error != std::errc() || end != item.data() + item.size()) {
      detail::throw_invalid("{} has {}, but takes plain numbers, without units", flag, detail::quote(item));
    }
    check(flag, value);
    stages[stage].*field = value;
  }
}

std::vector<pipeline::StageHardware> read_hardware(const PlanFlags& flags,
                                                   const std::vector<double>& measured, std::size_t count) {
  using pipeline::StageHardware;
  std::vector<StageHardware> stages(count);
  if (measured.size() == count) {
    for (std::size_t stage = 0; stage < count; ++stage) stages[stage].speed = measured[stage];
  } else if (!measured.empty() && !flags.speeds) {
    say(fmt::format("stage_speeds is for {} stages and not {}, so all get speed 1; see --speeds",
                    measured.size(), count));
  }
  set_for_stages(stages, &StageHardware::speed, "--speeds", flags.speeds, detail::check_rate);
  set_for_stages(stages, &StageHardware::memory_limit, "--memory-limit", flags.memory_limit,
                 detail::check_cost);
  set_for_stages(stages, &StageHardware::link_latency, "--link-latency", flags.link_latency,
                 detail::check_cost);
  set_for_stages(stages, &StageHardware::link_bandwidth, "--link-bandwidth", flags.link_bandwidth,
                 detail::check_rate);
  return stages;
}

std::optional<pipeline::Framework> read_framework(const PlanFlags& flags) {
  if (!flags.format) return {};
  return static_cast<pipeline::Framework>(detail::parse_choice("--export", *flags.format, export_names));
}

pipeline::PlanRequest read_plan_request(const PlanFlags& flags, const pipeline::LayerCosts& costs) {
  using pipeline::Schedule;
  if (!flags.stages && !flags.split) detail::throw_invalid("--stages is required, unless --split gives them");
  const bool is_for_vllm = read_framework(flags) == pipeline::Framework::vllm;
  pipeline::PlanRequest request;
  request.schedule = flags.schedule                   ? pipeline::parse_schedule(*flags.schedule)
                     : flags.objective || is_for_vllm ? Schedule::forward_only
                                                      : Schedule::one_f_one_b;
  if (flags.objective) {
    request.objective = static_cast<pipeline::Objective>(
        detail::parse_choice("--objective", *flags.objective, objective_names));
    if (request.schedule != Schedule::forward_only) {
      detail::throw_invalid("--objective is for the schedule forward-only, not {}",
                            to_string(request.schedule));
    }
  }
  request.chunks = plan_count("--chunks", flags.chunks, request.schedule == Schedule::interleaved ? 2 : 1);
  const int parts = flags.split ? static_cast<int>(comma_separated(*flags.split).size()) : 0;
  const int stages = plan_count("--stages", flags.stages, std::max(parts / request.chunks, 1));
  request.micro_batches = plan_count("--micro-batches", flags.micro_batches,
                                     request.objective == pipeline::Objective::latency ? 1 : stages);
  request.stages = read_hardware(flags, costs.stage_speeds, stages);
  if (flags.link_bandwidth &&
      std::ranges::max(costs.layers, {}, &pipeline::LayerCost::output_bytes).output_bytes == 0) {
    say("--link-bandwidth has no effect, because no layer in the file has output_bytes");
  }
  return request;
}

std::vector<std::vector<int>> read_split(const std::string& list, const pipeline::PlanRequest& request) {
  const std::vector<std::string> items = comma_separated(list);
  std::vector<std::vector<int>> layers(request.stages.size());
  if (items.size() != layers.size() * request.chunks) {
    detail::throw_invalid("--split has {} counts, but must have {}: one for each {}", items.size(),
                          layers.size() * request.chunks,
                          request.chunks > 1 ? "chunk of each stage" : "stage");
  }
  for (std::size_t part = 0; part < items.size(); ++part) {
    layers[part % layers.size()].push_back(static_cast<int>(
        detail::parse_in_range("a count in --split", items[part], 0, detail::largest_plan_count)));
  }
  return layers;
}

void write_plan_text(int fd, std::string_view text, std::string_view place) {
  while (!text.empty()) {
    const ssize_t written = ::write(fd, text.data(), text.size());
    if (written < 0 && errno != EINTR) detail::throw_errno(fmt::format("write to {}", place));
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void write_plan_file(const std::string& path, std::string_view text) {
  const std::string place = detail::quote(path);
  const detail::Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) detail::throw_errno("write to " + place);
  write_plan_text(file.get(), text, place);
}

void check_split_fits(const PlanReport& report) {
  for (std::size_t stage = 0; stage < report.request.stages.size(); ++stage) {
    if (report.choice.prediction.stages[stage].fits) continue;
    const double need = report.choice.prediction.stages[stage].memory;
    const double limit = report.request.stages[stage].memory_limit.value_or(need);
    detail::throw_error(ErrorCode::unavailable,
                        "this split does not fit: stage {} needs at least {} MB, and its limit is {} MB",
                        stage, detail::format_figure(need), detail::format_figure(limit));
  }
}

void run_plan(const PlanFlags& flags) {
  const auto framework = read_framework(flags);
  if (flags.format && flags.json) detail::throw_invalid("--export and --json both print; choose one");
  PlanReport report{pipeline::load_layer_costs(flags.costs), {}, {}, !flags.split};
  report.request = read_plan_request(flags, report.costs);
  report.choice = flags.split ? pipeline::complete_split(report.costs, report.request,
                                                         read_split(*flags.split, report.request))
                              : pipeline::choose_plan(report.costs, report.request);
  const pipeline::Plan& plan = report.choice.plan;
  const pipeline::ExportedPlan printed =
      framework ? export_plan(plan, *framework)
                : pipeline::ExportedPlan{flags.json ? plan_as_json(report) : plan_as_table(report)};
  for (const std::string& note : printed.notes) say(note);
  if (flags.svg) {
    write_plan_file(*flags.svg,
                    draw_timeline(report.costs, plan, report.request.stages, report.request.objective));
  }
  if (flags.output) write_plan_file(*flags.output, plan_as_json(report));
  write_plan_text(STDOUT_FILENO, printed.text, "stdout");
  if (flags.split) check_split_fits(report);
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  CLI::App& command =
      *app.add_subcommand("plan", "Give each stage of a pipeline its layers and their recompute modes");
  const auto add = [&](const char* name, const char* value, PlanFlag& flag, const char* help) {
    command.add_option_function<std::string>(
               name, [&flag](const std::string& text) { flag = text; }, help)
        ->type_name(value);
  };
  command.add_option("costs", flags->costs, "A layer-cost file, as `collectives analyze --json` prints")
      ->type_name("COSTS.json")
      ->required();
  add("--stages", "P", flags->stages, "How many stages share the layers");
  add("--micro-batches", "M", flags->micro_batches,
      "In a step (default: one for each stage, or 1 for latency)");
  add("--schedule", "S", flags->schedule,
      "1f1b (the default), zero-bubble, gpipe, interleaved or forward-only");
  add("--chunks", "V", flags->chunks, "On each stage, under interleaved (default: 2)");
  add("--objective", "O", flags->objective, "Plan forward-only for throughput (the default) or latency");
  add("--memory-limit", "MB[,MB...]", flags->memory_limit, "For all stages or for each (default: none)");
  add("--speeds", "X[,X...]", flags->speeds,
      "Of each stage, where 0.5 takes twice as long (default: the file's, or 1)");
  add("--link-latency", "MS[,MS...]", flags->link_latency,
      "Of all links, or from each stage to the next (default: 0)");
  add("--link-bandwidth", "GB/s[,...]", flags->link_bandwidth, "Likewise (default: no limit)");
  add("--split", "N,N...", flags->split, "Simulate these numbers of body layers, instead of searching");
  command.add_flag("--json", flags->json, "Print the plan and its figures as JSON");
  add("--export", "vllm|mindformers", flags->format, "Print the split as that framework's settings");
  add("--output", "FILE", flags->output, "Write a plan file");
  add("--svg", "FILE", flags->svg, "Draw the schedule");
  command.callback([flags] { run_plan(*flags); });
}

}  // namespace collectives::tools
