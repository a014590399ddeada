#include "planner/analyze/names.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>

#include "core/errors.h"
#include "core/text.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

nlohmann::json parse_model_layers(const std::string& path) {
  constexpr std::size_t largest = 1 << 20;
  std::ifstream file(path);
  std::string text(largest + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (!file.is_open() || file.bad()) throw_invalid("it cannot be read");
  if (text.size() > largest) throw_invalid("it is larger than 1 MiB");
  return nlohmann::json::parse(text);
}

const nlohmann::json& pick_model(nlohmann::json& root, const std::string& model) {
  if (root.is_object() && (model.empty() || root.value("name", "") == model)) return root;
  if (!root.is_array() || root.empty()) throw_invalid("it must be a list of models");
  if (model.empty() && root.size() == 1) return root[0];
  std::string names;
  for (const nlohmann::json& entry : root) {
    if (!model.empty() && entry.value("name", "") == model) return entry;
    names += (names.empty() ? "" : ", ") + quote(entry.value("name", ""));
  }
  throw_invalid("--model must be one of {}", names);
}

WantedNames read_model_layers(const std::string& path, const std::string& model) {
  nlohmann::json root = parse_model_layers(path);
  const nlohmann::json& entry = pick_model(root, model);
  WantedNames wanted{{}, entry.value("name", "")};
  const auto for_each_number = [&](const char* table, const auto& visit) {
    if (!entry.contains(table)) return;
    if (!entry[table].is_object()) throw_invalid("{} must map names to numbers", table);
    for (const auto& [name, value] : entry[table].items()) {
      const auto what = fmt::format("{} of {}", table, quote(name));
      if (!value.is_primitive()) throw_invalid("{} must be a number", what);
      visit(name, what, value.is_string() ? value.template get<std::string>() : value.dump());
    }
  };
  for_each_number("auto_partition_layer", [&](const auto& name, const auto& what, const auto& text) {
    const auto count = static_cast<int>(parse_in_range(what, text, 1, max_layer_instances));
    wanted.names.push_back({name, LayerKind::body, path, count});
  });
  for_each_number("pre_defined_layer", [&](const auto& name, const auto& what, const auto& text) {
    wanted.names.push_back(
        {name, parse_in_range(what, text, -1, 0) == 0 ? LayerKind::head : LayerKind::tail, path});
  });
  if (wanted.names.empty()) throw_invalid("it has neither pre_defined_layer nor auto_partition_layer");
  return wanted;
}

/// Whether one holds the other, or at most two letters differ.
bool look_alike(const std::string& a, const std::string& b) {
  constexpr std::size_t typos = 2;
  if (a.empty() || b.empty()) return false;
  if (a.find(b) != a.npos || b.find(a) != b.npos) return true;
  if (a.size() > b.size() + typos || b.size() > a.size() + typos) return false;
  std::vector<std::size_t> distances(b.size() + 1);
  std::iota(distances.begin(), distances.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = distances[0]++;
    for (std::size_t place = 1; place <= b.size(); ++place) {
      const std::size_t changed = diagonal + (letter != b[place - 1]);
      diagonal = distances[place];
      distances[place] = std::min({changed, diagonal + 1, distances[place - 1] + 1});
    }
  }
  return distances.back() <= typos;
}

}  // namespace

WantedNames gather_wanted_names(const pipeline::AnalysisOptions& options, const std::string& model_layers) {
  WantedNames from_file;
  if (!model_layers.empty()) {
    try {
      from_file = read_model_layers(model_layers, options.model);
    } catch (const std::exception& error) {
      throw_invalid("{}: {}", model_layers, error.what());
    }
  } else if (!options.model.empty()) {
    throw_invalid("--model {} needs a model_layers.json; give it with --model-layers", quote(options.model));
  }
  WantedNames wanted{{}, from_file.model};
  const auto add = [&](const WantedName& name) {
    if (name.name.empty()) throw_invalid("{} has an empty name", name.source);
    const auto same = std::ranges::find(wanted.names, name.name, &WantedName::name);
    if (same == wanted.names.end()) return wanted.names.push_back(name);
    if (same->kind != name.kind) throw_invalid("{} is named as two kinds of layer", quote(name.name));
  };
  const auto add_kind = [&](const std::vector<std::string>& names, LayerKind kind, const char* flag) {
    for (const std::string& name : names) add({name, kind, flag});
    for (const WantedName& name : from_file.names) {
      if (names.empty() && name.kind == kind) add(name);
    }
  };
  add_kind(options.layers, LayerKind::body, "--layers");
  add_kind(options.head, LayerKind::head, "--head");
  add_kind(options.tail, LayerKind::tail, "--tail");
  return wanted;
}

void LikelyNames::add(const LabelTable& names) {
  constexpr std::size_t most_kept = 1000;
  std::vector<Entry> families(names.families.size());
  for (const Label& label : names.labels) {
    families[label.family].time += label.time;
    families[label.family].instances += label.calls > 0;
  }
  std::vector<std::size_t> order(families.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t family) { return families[family].instances == 0; });
  std::ranges::sort(order, {}, [&](std::size_t family) { return -families[family].time; });
  order.resize(std::min(order.size(), most_kept));
  for (const std::size_t family : order) {
    Entry& entry = entries_[names.families[family].name];
    entry.time += families[family].time;
    entry.instances = std::max(entry.instances, families[family].instances);
  }
}

void LikelyNames::add(const std::string& name, double time) { entries_[name].time += time; }

std::string LikelyNames::describe(std::string_view wanted) const {
  constexpr std::size_t most_shown = 12;
  if (entries_.empty()) {
    return "\nThe traces have no named spans. PyTorch's profiler writes modules with with_stack=True.";
  }
  const std::string lower = to_lower_case(wanted);
  std::vector<std::tuple<bool, double, const std::string*, int>> order;
  order.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) {
    order.emplace_back(!look_alike(lower, to_lower_case(name)), -entry.time, &name, entry.instances);
  }
  std::ranges::sort(order);
  order.resize(std::min(order.size(), most_shown));
  std::string text = "\nLikely names:";
  for (const auto& [is_unlike, time, name, instances] : order) {
    text += "\n  " + quote(std::string_view(*name).substr(0, 200));
    if (instances > 1) text += fmt::format(" ({} instances)", instances);
  }
  return text;
}

}  // namespace collectives::detail
