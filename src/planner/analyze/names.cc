#include "planner/analyze/names.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "base/errors.h"
#include "base/json.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

std::string name_of_model(const JsonValue& entry) { return entry["name"] ? entry["name"].text() : ""; }

JsonValue pick_model(const JsonValue& root, const std::string& model) {
  const std::vector<JsonValue> entries = root.is_object() ? std::vector<JsonValue>(1, root) : root.items();
  if (entries.empty()) throw_invalid("it lists no model");
  constexpr auto keys =
      std::to_array<std::string_view>({"name", "pre_defined_layer", "auto_partition_layer"});
  std::string names;
  JsonValue picked;
  for (const JsonValue& entry : entries) {
    entry.refuse_near_misses(keys);
    names += (names.empty() ? "" : ", ") + quote(name_of_model(entry));
    if (model.empty() ? entries.size() > 1 : name_of_model(entry) != model) continue;
    if (picked) throw_invalid("it has two models called {}; keep one", quote(model));
    picked = entry;
  }
  if (!picked) throw_invalid("--model must be one of {}", names);
  return picked;
}

WantedNames read_model_layers(const JsonValue& model, const std::string& path) {
  WantedNames wanted{{}, name_of_model(model)};
  const JsonValue entry = model.known_as("model " + quote(wanted.model));
  if (const JsonValue body = entry["auto_partition_layer"]) {
    for (const auto& [name, count] : body.members()) {
      wanted.names.push_back({name, LayerKind::body, path, count.whole_number(1, max_layer_instances)});
    }
  }
  if (const JsonValue ends = entry["pre_defined_layer"]) {
    for (const auto& [name, end] : ends.members()) {
      wanted.names.push_back({name, end.whole_number(-1, 0) == 0 ? LayerKind::head : LayerKind::tail, path});
    }
  }
  if (wanted.names.empty()) throw_invalid("it has neither pre_defined_layer nor auto_partition_layer");
  return wanted;
}

/// Whether one holds the other, or at most two letters differ.
bool look_alike(const std::string& a, const std::string& b) {
  if (a.empty() || b.empty()) return false;
  return a.find(b) != a.npos || b.find(a) != b.npos || is_within_typos(a, b, 2);
}

}  // namespace

WantedNames gather_wanted_names(const pipeline::AnalysisOptions& options, const std::string& model_layers) {
  WantedNames from_file;
  if (!model_layers.empty()) {
    constexpr std::string_view what = "file of layer names";
    from_file =
        read_json(what, model_layers, read_small_file(what, model_layers), [&](const JsonValue& root) {
          return read_model_layers(pick_model(root, options.model), model_layers);
        });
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

void LikelyNames::add(const Trace& trace) {
  constexpr std::size_t most_kept = 1000;
  const LabelTable& names = trace.names;
  is_pytorch_ = is_pytorch_ || !trace.other_work.empty() || !trace.launches.empty();
  std::vector<Entry> families(names.families.size());
  for (const Label& label : names.labels) {
    const bool is_compiled = label.text.starts_with("Torch-Compiled Region");
    is_compiled_ = is_compiled_ || is_compiled;
    has_modules_ = has_modules_ || label.is_module;
    // PyTorch annotates these by itself.
    const bool is_wrapper = is_compiled || label.text.ends_with("DataParallel.forward");
    if (is_wrapper || (names.family_of(label).is_overhead && !label.is_module)) continue;
    families[label.family].time += label.time;
    families[label.family].instances += label.calls > 0;
  }
  std::vector<std::size_t> order(families.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t family) { return families[family].instances == 0; });
  std::ranges::sort(order, {}, [&](std::size_t family) { return -families[family].time; });
  if (order.size() > most_kept) order.resize(most_kept);
  for (const std::size_t family : order) {
    Entry& entry = entries_[names.families[family].name];
    entry.time += families[family].time;
    entry.instances = std::max(entry.instances, families[family].instances);
  }
}

void LikelyNames::add(const std::string& name, double time) { entries_[name].time += time; }

std::string LikelyNames::advise_recording() const {
  if (!is_compiled_ && (has_modules_ || (!is_pytorch_ && !entries_.empty()))) return "";
  return fmt::format(
      "\nThe traces {}. In PyTorch, record again {}under torch.profiler.profile(with_stack=True), with the "
      "CPU "
      "among its activities.",
      is_compiled_ ? "are of compiled code, which hides its modules" : "show no modules",
      is_compiled_ ? "without torch.compile, " : "");
}

std::string LikelyNames::describe(std::string_view wanted) const {
  constexpr std::size_t most_shown = 12;
  if (entries_.empty()) return "";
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
