#include <collectives/layer_costs.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/errors.h"
#include "core/fd.h"
#include "core/names.h"
#include "core/text.h"
#include "pipeline/counts.h"
#include "planner/cost_fields.h"

namespace collectives::detail {
namespace {

using CostJson = nlohmann::ordered_json;
using pipeline::LayerCost;
using pipeline::LayerCosts;

constexpr int cost_file_version = 1;
constexpr std::size_t largest_cost_file = std::size_t{16} << 20;
/// Writing and copying a value recurse.
constexpr int deepest_cost_nesting = 64;
constexpr auto layer_type_names = std::to_array<std::string_view>({"HEAD", "BODY", "TAIL"});

std::string dump_text(const CostJson& value, int indent = -1) {
  return value.dump(indent, ' ', false, CostJson::error_handler_t::replace);
}

bool is_non_finite(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (end != word.data() + word.size()) return false;
  const bool is_tiny = word.find('-', 1) != std::string_view::npos;
  return error == std::errc::result_out_of_range ? !is_tiny : !std::isfinite(value);
}

/// Python writes NaN and Infinity bare, and the parser would stop at them. As strings they get as far as an
/// error that names the layer and the field.
CostJson parse_cost_json(std::string_view json) {
  // The parser would take it for the end of the text.
  if (const std::size_t at = json.find('\0'); at != std::string_view::npos) {
    throw_invalid("byte {} is zero, but it must be JSON in UTF-8", at);
  }
  std::string text;
  int depth = 0;
  for (std::size_t at = 0, end = 0; at < json.size(); at = end) {
    if (json[at] == '"') {
      for (end = at + 1; end < json.size() && json[end] != '"';) end += json[end] == '\\' ? 2 : 1;
      ++end;
    } else {
      end = std::max(json.find_first_of("\"{}[],: \t\r\n", at), at + 1);
    }
    const std::string_view word = json.substr(at, end - at);
    depth += word == "{" || word == "[" ? 1 : word == "}" || word == "]" ? -1 : 0;
    if (depth > deepest_cost_nesting) throw_invalid("it nests more than {} deep", deepest_cost_nesting);
    text += is_non_finite(word) ? quote(word) : word;
  }
  try {
    return CostJson::parse(text);
  } catch (const CostJson::exception& error) {
    // What follows the semicolon quotes the input, at any length.
    const std::string_view what = error.what();
    const std::string_view reason = what.substr(what.find(' ') + 1);
    throw_invalid("it is not JSON: {}", reason.substr(0, std::min<std::size_t>(reason.find(';'), 200)));
  }
}

/// A value in the file, or the lack of one, and what an error calls it.
struct CostField {
  const CostJson* value;
  std::string name;
  /// What follows a name, such as " of layer "Block"".
  std::string place{};

  explicit operator bool() const { return value != nullptr; }

  [[noreturn]] void refuse(std::string_view wanted) const {
    const std::string found = value == nullptr         ? "missing"
                              : value->is_structured() ? fmt::format("an {}", value->type_name())
                                                       : value->dump(-1, ' ', true).substr(0, 60);
    throw_invalid("{}{} is {}, but must be {}", name, place, found, wanted);
  }

  CostField operator[](const std::string& key) const {
    if (!value->is_object()) refuse("an object");
    const auto found = value->find(key);
    return {found == value->end() ? nullptr : &*found, key, place};
  }

  std::vector<CostField> items() const {
    if (value == nullptr || !value->is_array()) refuse("an array");
    std::vector<CostField> list;
    for (const auto& item : *value) list.push_back({&item, fmt::format("{}[{}]", name, list.size()), place});
    return list;
  }

  double number_or_negative() const {
    return value != nullptr && value->is_number() ? value->get<double>() : -1;
  }

  double cost() const {
    const double number = number_or_negative();
    if (number < 0 || number > largest_cost) refuse(allowed_costs);
    return std::abs(number);
  }

  std::optional<double> optional_cost() const {
    return value == nullptr ? std::nullopt : std::optional(cost());
  }

  std::vector<double> costs() const {
    std::vector<double> list;
    if (value == nullptr) return list;
    for (const CostField& item : items()) list.push_back(item.cost());
    return list;
  }

  int count() const {
    const double number = number_or_negative();
    if (number < 1 || number > largest_plan_count || number != std::floor(number)) {
      refuse(fmt::format("a whole number from 1 to {}", largest_plan_count));
    }
    return static_cast<int>(number);
  }

  const std::string& text() const {
    if (value == nullptr || !value->is_string()) refuse("a string");
    return value->get_ref<const std::string&>();
  }
};

double read_backward_time(const CostField& layer, const ModeFields& fields, double time) {
  const double coefficient = layer[fields.coefficient].optional_cost().value_or(fields.default_coefficient);
  std::optional<double> given = layer[fields.time].optional_cost();
  if (!given && fields.mode == pipeline::Recompute::full) given = layer["recompute_time "].optional_cost();
  return given.value_or(2 * time * (1 + coefficient));
}

LayerCost read_layer_cost(CostField entry) {
  CostField name = entry["name"];
  name.place = " of " + entry.name;
  LayerCost layer{.name = name.text()};
  entry.place = field_of_layer("", layer.name);

  const CostField type = entry["type"];
  layer.kind =
      static_cast<pipeline::LayerKind>(parse_choice(type.name + type.place, type.text(), layer_type_names));
  if (const CostField count = entry["nb_layer"]; count || layer.kind == pipeline::LayerKind::body) {
    layer.count = count.count();
  }
  const double time = entry["time"].cost();
  layer.forward_time = entry["forward_time"].optional_cost().value_or(time);
  layer.forward_times = entry["forward_times"].costs();
  layer.backward_times = entry["backward_times"].costs();
  layer.output_bytes = entry["output_bytes"].optional_cost().value_or(0);
  layer.parameter_memory = entry["memory_parameter"].optional_cost();
  for (const ModeFields& fields : mode_fields) {
    const double backward_time = read_backward_time(entry, fields, time);
    const std::optional<double> memory = entry[fields.memory].optional_cost();
    if (fields.mode == pipeline::Recompute::none) {
      layer.activation_memory = memory;
      if (entry[fields.time] || backward_time != 2 * layer.forward_time) layer.backward_time = backward_time;
    } else if (memory) {
      layer.recompute[fields.mode] = {backward_time, *memory};
    }
  }
  return layer;
}

LayerCosts read_layer_costs(const CostField& root) {
  if (const CostField version = root["version"];
      version && version.number_or_negative() != cost_file_version) {
    version.refuse(std::to_string(cost_file_version));
  }
  LayerCosts costs;
  if (const CostField name = root["name"]) costs.name = name.text();
  for (const CostField& entry : root["layers_description"].items()) {
    costs.layers.push_back(read_layer_cost(entry));
  }
  costs.stage_speeds = root["stage_speeds"].costs();
  if (const CostField analysis = root["analysis"]) {
    if (!analysis.value->is_object()) analysis.refuse("an object");
    costs.analysis = dump_text(*analysis.value);
  }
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

CostJson write_analysis(const std::string& text) {
  try {
    CostJson analysis = parse_cost_json(text);
    if (!analysis.is_object()) throw_invalid("it must be a JSON object");
    return analysis;
  } catch (const Error& error) {
    throw_invalid("LayerCosts::analysis is wrong: {}", error.what());
  }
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
  if (!costs.analysis.empty()) root["analysis"] = detail::write_analysis(costs.analysis);
  return detail::dump_text(root, 2) + "\n";
}

LayerCosts parse_layer_costs(std::string_view json, std::string_view source) {
  try {
    const detail::CostJson root = detail::parse_cost_json(json);
    return detail::read_layer_costs({&root, "the top level"});
  } catch (const Error& error) {
    detail::throw_invalid("the layer-cost file {} is wrong: {}", detail::quote(source), error.what());
  }
}

LayerCosts load_layer_costs(const std::string& path) {
  const detail::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 1; got != 0;) {
    got = file ? ::read(file.get(), block.data(), block.size()) : -1;
    if (got < 0 && (!file || errno != EINTR)) {
      const std::string reason = std::generic_category().message(errno);
      detail::throw_invalid("cannot read the layer-cost file {}: {}", detail::quote(path), reason);
    }
    text.append(block.data(), std::max<ssize_t>(got, 0));
    if (text.size() > detail::largest_cost_file) {
      detail::throw_invalid("the layer-cost file {} is larger than {} MiB", detail::quote(path),
                            detail::largest_cost_file >> 20);
    }
  }
  return parse_layer_costs(text, path);
}

}  // namespace collectives::pipeline
