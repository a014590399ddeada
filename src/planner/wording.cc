#include "planner/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "planner/layer_table.h"

namespace collectives::detail {
namespace {

constexpr std::size_t longest_shown_name = 40;

/// Calls `visit(stage, index)` for each body layer.
template <class Visit>
void for_each_planned_layer(const pipeline::Plan& plan, const Visit& visit) {
  const std::vector<int> ends = part_ends(plan.layers);
  int index = 0;
  for (std::size_t part = 0; part < ends.size(); ++part) {
    for (; index < ends[part]; ++index) visit(part % plan.layers.size(), index);
  }
}

/// The bytes of the first character, or 0 if it is malformed or not text.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  if (length < 2 || length > 4 || length > text.size()) return 0;
  unsigned code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const bool is_text = length == 2   ? code >= 0xa0
                       : length == 3 ? code >= 0x800 && code < 0xfffe && (code < 0xd800 || code > 0xdfff)
                                     : code >= 0x10000 && code <= 0x10ffff;
  return is_text ? length : 0;
}

}  // namespace

std::string describe_schedule(const pipeline::Plan& plan, pipeline::Objective objective) {
  const bool is_inference = plan.schedule == pipeline::Schedule::forward_only;
  const std::size_t chunks = plan.layers[0].size();
  return fmt::format("{}{}, {} stage{}{}, {} micro-batch{}", to_string(plan.schedule),
                     !is_inference                               ? ""
                     : objective == pipeline::Objective::latency ? " for latency"
                                                                 : " for throughput",
                     plan.layers.size(), plan.layers.size() == 1 ? "" : "s",
                     chunks > 1 ? fmt::format(" of {} chunks", chunks) : "", plan.micro_batches,
                     plan.micro_batches == 1 ? "" : "es");
}

std::vector<std::string> describe_contents(const pipeline::LayerCosts& costs, const pipeline::Plan& plan) {
  // By stage, and then in the model's order.
  std::vector<std::map<std::pair<pipeline::LayerKind, std::size_t>, int>> counts(plan.layers.size());
  std::vector<std::size_t> body;
  for (std::size_t sort = 0; sort < costs.layers.size(); ++sort) {
    const pipeline::LayerCost& layer = costs.layers[sort];
    if (layer.kind == pipeline::LayerKind::body) {
      body.insert(body.end(), layer.count, sort);
    } else {
      (layer.kind == pipeline::LayerKind::head ? counts.front() : counts.back())[{layer.kind, sort}] =
          layer.count;
    }
  }
  for_each_planned_layer(
      plan, [&](std::size_t stage, int index) { ++counts[stage][{pipeline::LayerKind::body, body[index]}]; });

  std::vector<std::string> texts;
  for (const auto& stage : counts) {
    std::string& text = texts.emplace_back();
    for (const auto& [key, count] : stage) {
      if (!text.empty()) text += ", ";
      if (count > 1 || key.first == pipeline::LayerKind::body) text += fmt::format("{} x ", count);
      text += printable(costs.layers[key.second].name, longest_shown_name);
    }
  }
  return texts;
}

std::vector<std::string> describe_recompute(const pipeline::Plan& plan) {
  std::vector<std::map<pipeline::Recompute, int, std::greater<>>> counts(plan.layers.size());
  if (!plan.recompute.empty()) {
    for_each_planned_layer(plan,
                           [&](std::size_t stage, int index) { ++counts[stage][plan.recompute[index]]; });
  }
  std::vector<std::string> texts;
  for (const auto& stage : counts) {
    std::string& text = texts.emplace_back();
    for (const auto& [mode, count] : stage) {
      if (mode == pipeline::Recompute::none) continue;
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, to_string(mode));
    }
  }
  return texts;
}

std::string format_figure(double value) {
  return value >= 1e4 && value < 1e15 ? fmt::format("{:.0f}", value) : fmt::format("{:.5g}", value);
}

std::string printable(std::string_view text, std::size_t most) {
  std::string shown;
  for (std::size_t count = 0; !text.empty(); ++count) {
    if (count == most) return shown + "...";
    const std::size_t length = printable_length(text);
    shown += length == 0 ? "?" : text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

}  // namespace collectives::detail
