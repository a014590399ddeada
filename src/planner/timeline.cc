#include <collectives/planner.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "planner/prediction.h"
#include "planner/wording.h"

namespace collectives::detail {
namespace {

std::string xml_text(std::string_view text, std::size_t most) {
  std::string escaped;
  for (const char letter : printable(text, most)) {
    switch (letter) {
      case '&':
        escaped += "&amp;";
        break;
      case '<':
        escaped += "&lt;";
        break;
      case '>':
        escaped += "&gt;";
        break;
      case '"':
        escaped += "&quot;";
        break;
      default:
        escaped += letter;
    }
  }
  return escaped;
}

class Timeline {
 public:
  Timeline(int stages, double step_time) : stages_(stages), span_(step_time > 0 ? step_time : 1) {
    svg_ = fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="DejaVu Sans, Helvetica, Arial, sans-serif">)"
        "\n",
        width, row_top(stages) + 48);
    rectangle(0, 0, width, row_top(stages) + 48, "#ffffff");
  }

  void heading(std::string_view name, std::string_view summary, pipeline::Schedule schedule) {
    const bool trains = schedule != pipeline::Schedule::forward_only;
    const bool splits = schedule == pipeline::Schedule::zero_bubble;
    text(margin, 26, 16, "start", ink, name.empty() ? "Pipeline" : name, 70);
    text(margin, 48, 12, "start", faint_ink, summary);
    double x = left + plot_width - (splits ? 335 : trains ? 240 : 140);
    const auto key = [&](std::string_view color, std::string_view label) {
      rectangle(x, 38, 12, 12, color);
      text(x + 17, 48, 12, "start", faint_ink, label);
      x += 95;
    };
    key(forward_colors[0], "forward");
    if (trains) key(backward_colors[0], "backward");
    if (splits) key(weights_color, "weights");
    key(idle_color, "idle");
    text(width - margin, 48, 12, "end", faint_ink, "bubble");
  }

  void row(int stage, std::string_view contents, std::string_view recompute, double bubble) {
    const double top = row_top(stage);
    const std::string name = fmt::format("Stage {}", stage);
    text(margin, top + 13, 12, "start", ink,
         recompute.empty() ? name : fmt::format("{} (recompute: {})", name, recompute), 40);
    text(margin, top + 27, 10, "start", faint_ink, contents, 48);
    rectangle(left, top, plot_width, bar_height, idle_color);
    text(width - margin, top + 19, 12, "end", ink, fmt::format("{:.1f}%", 100 * bubble));
  }

  void bars(const std::vector<TimedSpan>& spans) {
    constexpr double thinnest = 0.5;
    std::vector<double> drawn_to(stages_, -unbounded);
    for (const TimedSpan& span : spans) {
      const int stage = span.part % stages_;
      const double end = x_of(span.end);
      const double length = end - x_of(span.start);
      // One bar stands for all that would fall on it, which bounds the size of the file.
      if (length <= 0 || (length < thinnest && std::abs(end - drawn_to[stage]) < thinnest)) continue;
      drawn_to[stage] = end;
      const double gap = length > 4 ? 1 : 0;
      rectangle(end - length, row_top(stage), std::max(length - gap, thinnest), bar_height, color_of(span));
      const std::string label = std::to_string(span.micro_batch);
      const double size = length > 30 ? 11 : 8;
      if (length < 0.65 * size * static_cast<double>(label.size()) + 1) continue;
      text(end - (length + gap) / 2, row_top(stage) + 15 + size / 3, size, "middle", ink, label);
    }
  }

  std::string finish(bool has_chunks) && {
    const double power = std::pow(10, std::floor(std::log10(span_ / 5)));
    const double tick = power * (span_ / power > 25 ? 5 : span_ / power > 10 ? 2 : 1);
    const double y = row_top(stages_);
    rectangle(left, y, plot_width, 1, faint_ink);
    for (int index = 0; index <= 10 && index * tick <= span_ * (1 + planning_tolerance); ++index) {
      rectangle(x_of(index * tick), y, 1, 5, faint_ink);
      text(x_of(index * tick), y + 18, 11, "middle", faint_ink, format_figure(index * tick));
    }
    text(
        left + plot_width / 2, y + 38, 12, "middle", faint_ink,
        fmt::format("Time in ms. Numbers are micro-batches{}.", has_chunks ? ", and shades are chunks" : ""));
    return std::move(svg_) + "</svg>\n";
  }

 private:
  static constexpr double margin = 16;
  static constexpr double left = 300;
  static constexpr double plot_width = 1100;
  static constexpr double width = left + plot_width + 76;
  static constexpr double bar_height = 30;
  static constexpr std::string_view ink = "#1a1a1a";
  static constexpr std::string_view faint_ink = "#555555";
  static constexpr std::string_view idle_color = "#eeeeee";
  /// By chunk. Blue and orange stay apart for colour-blind readers.
  static constexpr std::array<std::string_view, 3> forward_colors = {"#7fb3e6", "#b9d8f5", "#5594d4"};
  static constexpr std::array<std::string_view, 3> backward_colors = {"#f2a65a", "#fad0a3", "#dd8530"};
  static constexpr std::string_view weights_color = "#4fb99f";

  static double row_top(int stage) { return 64 + stage * (bar_height + 6); }
  std::string_view color_of(const TimedSpan& span) const {
    if (span.kind == pipeline::Step::Kind::backward_weights) return weights_color;
    const auto& colors = span.kind == pipeline::Step::Kind::backward ? backward_colors : forward_colors;
    return colors[span.part / stages_ % colors.size()];
  }
  double x_of(double time) const { return left + time / span_ * plot_width; }

  void rectangle(double x, double y, double length, double height, std::string_view color) {
    svg_ += fmt::format(R"(<rect x="{:.2f}" y="{}" width="{:.2f}" height="{}" fill="{}"/>)", x, y, length,
                        height, color);
    svg_ += '\n';
  }

  void text(double x, double y, double size, std::string_view anchor, std::string_view color,
            std::string_view words, std::size_t most = 200) {
    svg_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" font-size="{}" text-anchor="{}" fill="{}">{}</text>)",
                        x, y, size, anchor, color, xml_text(words, most));
    svg_ += '\n';
  }

  int stages_;
  double span_;
  std::string svg_;
};

}  // namespace
}  // namespace collectives::detail

namespace collectives::pipeline {

std::string draw_timeline(const LayerCosts& costs, const Plan& plan, const std::vector<StageHardware>& stages,
                          Objective objective) {
  const PlanRequest request = detail::request_of(plan, stages, objective);
  const detail::LayerTable table(costs, request);
  const detail::Simulator simulator(request);
  const Prediction prediction = detail::predict_plan(plan, request, table, simulator);
  const std::vector<std::string> contents = detail::describe_contents(costs, plan);
  const std::vector<std::string> recompute = detail::describe_recompute(plan);

  detail::Timeline timeline(table.stages(), prediction.step_time);
  timeline.heading(costs.name,
                   fmt::format("{}: a step takes {} ms", detail::describe_schedule(plan, objective),
                               detail::format_figure(prediction.step_time)),
                   plan.schedule);
  for (int stage = 0; stage < table.stages(); ++stage) {
    timeline.row(stage, contents[stage], recompute[stage], prediction.stages[stage].bubble);
  }
  timeline.bars(simulator.spans(table.loads(plan)));
  return std::move(timeline).finish(request.chunks > 1);
}

}  // namespace collectives::pipeline
