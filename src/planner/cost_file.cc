#include <collectives/layer_costs.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json.h"
#include "base/names.h"
#include "base/text.h"
#include "pipeline/counts.h"
#include "planner/cost_fields.h"

namespace collectives::detail {
namespace {

using CostJson = nlohmann::ordered_json;
using pipeline::LayerCost;
using pipeline::LayerCosts;

constexpr int cost_file_version = 1;
constexpr std::string_view cost_file_noun = "layer-cost file";
constexpr auto layer_type_names = std::to_array<std::string_view>({"HEAD", "BODY", "TAIL"});
constexpr auto cost_file_keys = std::to_array<std::string_view>(
    {"version", "name", "layers_description", "stage_speeds", "working_memory", "analysis"});
/// As SAPP spells it.
constexpr const char* spaced_recompute_time = "recompute_time ";

std::vector<std::string_view> layer_cost_keys() {
  std::vector<std::string_view> keys = {"name",
                                        "type",
                                        "nb_layer",
                                        "time",
                                        "forward_time",
                                        "forward_times",
                                        "backward_times",
                                        "output_bytes",
                                        "memory_parameter",
                                        weights_share_field};
  for (const ModeFields& fields : mode_fields)
    keys.insert(keys.end(), {fields.memory, fields.time, fields.coefficient});
  keys.emplace_back(spaced_recompute_time);
  return keys;
}

double read_cost(const JsonValue& field) {
  const double number = field.number().value_or(-1);
  if (number < 0 || number > largest_cost) field.refuse(allowed_costs);
  return std::abs(number);
}

std::optional<double> read_optional_cost(const JsonValue& field) {
  return field ? std::optional(read_cost(field)) : std::nullopt;
}

std::vector<double> read_cost_list(const JsonValue& field) {
  std::vector<double> list;
  if (!field) return list;
  for (const JsonValue& item : field.items()) list.push_back(read_cost(item));
  return list;
}

double read_backward_time(const JsonValue& layer, const ModeFields& fields, double time) {
  const double coefficient =
      read_optional_cost(layer[fields.coefficient]).value_or(fields.default_coefficient);
  std::optional<double> given = read_optional_cost(layer[fields.time]);
  if (fields.mode == pipeline::Recompute::full && layer[spaced_recompute_time]) {
    const double spaced = read_cost(layer[spaced_recompute_time]);
    if (given.value_or(spaced) != spaced) {
      throw_invalid("{} is given twice, once with a trailing space; keep one", layer[fields.time].name());
    }
    given = spaced;
  }
  return given.value_or(2 * time * (1 + coefficient));
}

LayerCost read_layer_cost(const JsonValue& item) {
  const JsonValue entry = item["name"] ? item.known_as("layer " + quote(item["name"].text())) : item;
  entry.refuse_near_misses(layer_cost_keys());
  LayerCost layer{.name = entry["name"].text()};

  const JsonValue type = entry["type"];
  layer.kind = static_cast<pipeline::LayerKind>(parse_choice(type.name(), type.text(), layer_type_names));
  if (const JsonValue count = entry["nb_layer"]; count || layer.kind == pipeline::LayerKind::body) {
    layer.count = count.whole_number(1, largest_plan_count);
  }
  const double time = read_cost(entry["time"]);
  layer.forward_time = read_optional_cost(entry["forward_time"]).value_or(time);
  layer.forward_times = read_cost_list(entry["forward_times"]);
  layer.backward_times = read_cost_list(entry["backward_times"]);
  layer.output_bytes = read_optional_cost(entry["output_bytes"]).value_or(0);
  layer.parameter_memory = read_optional_cost(entry["memory_parameter"]);
  if (const JsonValue share = entry[weights_share_field]) {
    if (!share.number()) share.refuse(allowed_shares);
    layer.backward_weights_share = share.number().value_or(0);
  }
  for (const ModeFields& fields : mode_fields) {
    const double backward_time = read_backward_time(entry, fields, time);
    const std::optional<double> memory = read_optional_cost(entry[fields.memory]);
    if (fields.mode == pipeline::Recompute::none) {
      layer.activation_memory = memory;
      if (entry[fields.time] || backward_time != 2 * layer.forward_time) layer.backward_time = backward_time;
    } else if (memory) {
      layer.recompute[fields.mode] = {backward_time, *memory};
    }
  }
  return layer;
}

std::string read_analysis(const JsonValue& analysis) {
  if (!analysis.is_object()) analysis.refuse("an object");
  return analysis.dump();
}

LayerCosts read_layer_costs(const JsonValue& root) {
  if (const JsonValue version = root["version"]) version.whole_number(cost_file_version, cost_file_version);
  root.refuse_near_misses(cost_file_keys);
  LayerCosts costs;
  if (const JsonValue name = root["name"]) costs.name = name.text();
  for (const JsonValue& entry : root["layers_description"].items()) {
    costs.layers.push_back(read_layer_cost(entry));
  }
  costs.stage_speeds = read_cost_list(root["stage_speeds"]);
  costs.working_memory = read_optional_cost(root["working_memory"]).value_or(0);
  if (const JsonValue analysis = root["analysis"]) costs.analysis = read_analysis(analysis);
  validate(costs);
  return costs;
}

CostJson write_layer_cost(const LayerCost& layer, const std::string& model) {
  CostJson entry;
  entry["name"] = layer.name;
  entry["model_name"] = model;
  entry["type"] = std::string(name_in(layer_type_names, layer.kind));
  entry["nb_layer"] = layer.count;
  entry["time"] = layer.forward_time;
  if (layer.backward_time) entry[mode_fields[0].time] = *layer.backward_time;
  if (!layer.forward_times.empty()) entry["forward_times"] = layer.forward_times;
  if (!layer.backward_times.empty()) entry["backward_times"] = layer.backward_times;
  if (layer.backward_weights_share != LayerCost().backward_weights_share) {
    entry[weights_share_field] = layer.backward_weights_share;
  }
  if (layer.output_bytes != 0) entry["output_bytes"] = layer.output_bytes;
  if (layer.parameter_memory) entry["memory_parameter"] = *layer.parameter_memory;
  if (layer.activation_memory) entry[mode_fields[0].memory] = *layer.activation_memory;
  for (const auto& [mode, cost] : layer.recompute) {
    const ModeFields& fields = mode_fields[static_cast<std::size_t>(mode)];
    entry[fields.memory] = cost.activation_memory;
    entry[fields.time] = cost.backward_time;
  }
  return entry;
}

}  // namespace
}  // namespace collectives::detail

namespace collectives::pipeline {

std::string to_json(const LayerCosts& costs) {
  using detail::CostJson;
  validate(costs);
  // Other readers of the format want the names in these two tables too.
  CostJson ends = CostJson::object();
  CostJson body = CostJson::object();
  CostJson layers = CostJson::array();
  for (const LayerCost& layer : costs.layers) {
    if (layer.kind == LayerKind::body) {
      body[layer.name] = body.value(layer.name, 0LL) + layer.count;
    } else {
      ends[layer.name] = layer.kind == LayerKind::head ? 0 : -1;
    }
    layers.push_back(detail::write_layer_cost(layer, costs.name));
  }
  CostJson root;
  root["version"] = detail::cost_file_version;
  root["name"] = costs.name;
  root["pre_defined_layer"] = std::move(ends);
  root["auto_partition_layer"] = std::move(body);
  root["layers_description"] = std::move(layers);
  if (!costs.stage_speeds.empty()) root["stage_speeds"] = costs.stage_speeds;
  if (costs.working_memory != 0) root["working_memory"] = costs.working_memory;
  if (!costs.analysis.empty()) {
    root["analysis"] = CostJson::parse(
        detail::read_json("member", "LayerCosts::analysis", costs.analysis, detail::read_analysis));
  }
  return root.dump(2, ' ', false, CostJson::error_handler_t::replace) + "\n";
}

LayerCosts parse_layer_costs(std::string_view json, std::string_view source) {
  return detail::read_json(detail::cost_file_noun, source, json, detail::read_layer_costs);
}

LayerCosts load_layer_costs(const std::string& path) {
  return parse_layer_costs(detail::read_small_file(detail::cost_file_noun, path), path);
}

}  // namespace collectives::pipeline
