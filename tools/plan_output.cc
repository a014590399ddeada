#include "plan_output.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "planner/layer_table.h"
#include "planner/wording.h"

namespace collectives::tools {
namespace {

using detail::format_figure;

int layers_on(const pipeline::Plan& plan, std::size_t stage) {
  return std::accumulate(plan.layers[stage].begin(), plan.layers[stage].end(), 0);
}

double mean_bubble(const pipeline::Prediction& prediction) {
  double sum = 0;
  for (const pipeline::StagePrediction& stage : prediction.stages) sum += stage.bubble;
  return sum / static_cast<double>(prediction.stages.size());
}

double gain_over_even(const pipeline::PlanChoice& choice) {
  const double time = choice.prediction.step_time;
  return time > 0 ? choice.even_step_time.value_or(time) / time : 1;
}

bool has_even_split(const PlanReport& report) {
  return detail::count_body_layers(report.costs) >= std::ssize(report.request.stages) * report.request.chunks;
}

std::vector<std::string> slow_stage_notes(const PlanReport& report) {
  // Measured speeds are never quite equal.
  constexpr double notable = 1.1;
  const auto& stages = report.request.stages;
  const double fastest = std::ranges::max(stages, {}, &pipeline::StageHardware::speed).speed;
  std::vector<std::string> notes;
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (fastest < notable * stages[stage].speed) continue;
    notes.push_back(
        fmt::format("Stage {} is {:.3g}x slower than the fastest, and has {} of the {} body layers.", stage,
                    fastest / stages[stage].speed, layers_on(report.choice.plan, stage),
                    detail::count_body_layers(report.costs)));
  }
  return notes;
}

struct PlanColumn {
  std::vector<std::string> cells;
  bool is_text = false;
};

std::string lay_out_columns(const std::vector<PlanColumn>& columns) {
  std::vector<std::string> lines(columns[0].cells.size());
  for (const PlanColumn& column : columns) {
    const std::size_t width = std::ranges::max(column.cells, {}, &std::string::size).size();
    for (std::size_t row = 0; row < lines.size(); ++row) {
      const std::string& cell = column.cells[row];
      const std::string space(width - cell.size(), ' ');
      if (&column == &columns.back()) {
        lines[row] += cell;
      } else {
        lines[row] += (column.is_text ? cell + space : space + cell) + "  ";
      }
    }
  }
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

std::string stage_table(const PlanReport& report) {
  const pipeline::Plan& plan = report.choice.plan;
  const auto& stages = report.choice.prediction.stages;
  const std::vector<std::string> recompute = detail::describe_recompute(plan);
  const std::vector<std::string> contents = detail::describe_contents(report.costs, plan);
  const bool trains = plan.schedule != pipeline::Schedule::forward_only;
  const bool has_memory = std::ranges::any_of(stages, [](const auto& stage) { return stage.memory > 0; });

  std::vector<PlanColumn> columns;
  const auto add = [&](std::string title, bool is_text, const auto& cell) {
    PlanColumn& column = columns.emplace_back(PlanColumn{{std::move(title)}, is_text});
    for (std::size_t stage = 0; stage < stages.size(); ++stage) column.cells.push_back(cell(stage));
  };
  add("stage", false, [&](std::size_t at) { return std::to_string(at); });
  add("layers", false, [&](std::size_t at) { return fmt::format("{}", fmt::join(plan.layers[at], "+")); });
  if (!plan.recompute.empty()) {
    add("recompute", true, [&](std::size_t at) { return recompute[at].empty() ? "-" : recompute[at]; });
  }
  add("forward ms", false, [&](std::size_t at) { return format_figure(stages[at].forward_time); });
  if (trains)
    add("backward ms", false, [&](std::size_t at) { return format_figure(stages[at].backward_time); });
  add("bubble", false, [&](std::size_t at) { return fmt::format("{:.1f}%", 100 * stages[at].bubble); });
  add("peak MB", false, [&](std::size_t at) { return has_memory ? format_figure(stages[at].memory) : "-"; });
  add("contents", true, [&](std::size_t at) { return contents[at]; });
  return lay_out_columns(columns);
}

std::string even_split_line(const PlanReport& report) {
  if (!report.choice.even_step_time) {
    return has_even_split(report) ? "does not fit in memory" : "has too few layers for the stages";
  }
  return fmt::format("{} ms, so the gain is {:.3f}x", format_figure(*report.choice.even_step_time),
                     gain_over_even(report.choice));
}

}  // namespace

std::string plan_as_table(const PlanReport& report) {
  const pipeline::PlanChoice& choice = report.choice;
  std::string text = report.costs.name.empty() ? "" : detail::printable(report.costs.name, 80) + ": ";
  text += fmt::format("{}\n\n{}\nStep time:   {} ms, with a bubble of {:.1f}%\nEven split:  {}\n",
                      detail::describe_schedule(choice.plan, report.request.objective), stage_table(report),
                      format_figure(choice.prediction.step_time), 100 * mean_bubble(choice.prediction),
                      even_split_line(report));
  if (choice.proven_best) {
    text += "Search:      proven best\n";
  } else if (report.was_searched) {
    text += fmt::format("Search:      not proven best; the lower bound is {} ms, {:.2g}% less\n",
                        format_figure(choice.lower_bound),
                        100 * (1 - choice.lower_bound / choice.prediction.step_time));
  }
  for (const std::string& note : slow_stage_notes(report)) text += note + '\n';
  return text;
}

std::string plan_as_json(const PlanReport& report) {
  const pipeline::PlanChoice& choice = report.choice;
  auto root = nlohmann::ordered_json::parse(to_json(choice.plan));
  if (choice.plan.schedule == pipeline::Schedule::forward_only) {
    root["objective"] = report.request.objective == pipeline::Objective::latency ? "latency" : "throughput";
  }
  root["step_time"] = choice.prediction.step_time;
  root["bubble"] = mean_bubble(choice.prediction);
  if (choice.even_step_time) {
    root["even_step_time"] = *choice.even_step_time;
    root["gain"] = gain_over_even(choice);
  }
  if (report.was_searched) {
    root["proven_best"] = choice.proven_best;
    root["lower_bound"] = choice.lower_bound;
  }
  root["notes"] = slow_stage_notes(report);
  for (std::size_t index = 0; index < choice.prediction.stages.size(); ++index) {
    const pipeline::StagePrediction& stage = choice.prediction.stages[index];
    auto& entry = root["stages"][index];
    entry["memory"] = stage.memory;
    entry["forward_time"] = stage.forward_time;
    entry["backward_time"] = stage.backward_time;
    entry["bubble"] = stage.bubble;
    entry["speed"] = report.request.stages[index].speed;
  }
  return root.dump(2) + '\n';
}

}  // namespace collectives::tools
