#include <collectives/plan.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/errors.h"
#include "core/fd.h"
#include "core/text.h"
#include "pipeline/counts.h"
#include "pipeline/layout.h"

namespace collectives::detail {
namespace {

using pipeline::Plan;
using pipeline::Recompute;

constexpr int plan_file_version = 1;
constexpr std::size_t largest_plan_file = std::size_t{16} << 20;

std::ptrdiff_t count_recomputed(const std::vector<Recompute>& modes) {
  return std::ssize(modes) - std::ranges::count(modes, Recompute::none);
}

/// A value in a plan file, or the lack of one, and the way to it.
struct PlanField {
  const nlohmann::json* value;
  std::string path;

  explicit operator bool() const { return value != nullptr; }

  [[noreturn]] void refuse(std::string_view wanted) const {
    const std::string found = value == nullptr         ? "missing"
                              : value->is_structured() ? fmt::format("an {}", value->type_name())
                                                       : value->dump(-1, ' ', true).substr(0, 60);
    throw_invalid("{} is {}, but must be {}", path.empty() ? "the top level" : path, found, wanted);
  }

  PlanField operator[](const std::string& name) const {
    if (!value->is_object()) refuse("an object");
    const auto found = value->find(name);
    return {found == value->end() ? nullptr : &*found, path.empty() ? name : path + "." + name};
  }

  std::vector<PlanField> items() const {
    if (value == nullptr || !value->is_array()) refuse("an array");
    std::vector<PlanField> list;
    for (const auto& item : *value) list.push_back({&item, fmt::format("{}[{}]", path, list.size())});
    return list;
  }

  int count(int least, int most = largest_plan_count) const {
    const double number = value != nullptr && value->is_number() ? value->get<double>() : -1;
    if (number < least || number > most || number != static_cast<int>(number)) {
      refuse(least == most ? std::to_string(least)
                           : fmt::format("a whole number from {} to {}", least, most));
    }
    return static_cast<int>(number);
  }

  const std::string& text() const {
    if (!value->is_string()) refuse("a string");
    return value->get_ref<const std::string&>();
  }
};

std::vector<int> read_chunks(const PlanField& field, int layers) {
  if (!field) return {layers};
  std::vector<int> chunks;
  for (const PlanField& chunk : field.items()) chunks.push_back(chunk.count(0));
  if (const auto sum = std::accumulate(chunks.begin(), chunks.end(), 0LL); sum != layers) {
    throw_invalid("{} adds up to {}, but the stage has {} layers", field.path, sum, layers);
  }
  return chunks;
}

std::vector<Recompute> read_modes(const PlanField& stage, int layers) {
  const PlanField list = stage["recompute"];
  const PlanField recomputed = stage["recomputed"];
  const int count = recomputed ? recomputed.count(0, layers) : 0;
  std::vector<Recompute> modes;
  if (!list) {
    modes.resize(count, Recompute::full);
    modes.resize(layers, Recompute::none);
    return modes;
  }
  for (const PlanField& mode : list.items()) {
    modes.push_back(static_cast<Recompute>(parse_choice(mode.path, mode.text(), recompute_names)));
  }
  if (std::ssize(modes) != layers) {
    throw_invalid("{} has {} modes, but the stage has {} layers", list.path, modes.size(), layers);
  }
  if (recomputed && count != count_recomputed(modes)) {
    recomputed.refuse(fmt::format("{}, as in {}", count_recomputed(modes), list.path));
  }
  return modes;
}

Plan read_plan(const PlanField& root) {
  Plan plan;
  if (const PlanField version = root["version"]) version.count(plan_file_version, plan_file_version);
  if (const PlanField name = root["schedule"]) plan.schedule = pipeline::parse_schedule(name.text());
  if (const PlanField count = root["micro_batches"]) plan.micro_batches = count.count(1);
  std::vector<std::vector<Recompute>> modes;
  int total = 0;
  for (const PlanField& stage : root["stages"].items()) {
    const int layers = stage["layers"].count(0);
    check_plan_count("the number of layers", total += layers, 0);
    plan.layers.push_back(read_chunks(stage["chunks"], layers));
    modes.push_back(read_modes(stage, layers));
  }
  pipeline::validate(plan);

  std::vector<int> taken(modes.size());
  for (std::size_t chunk = 0; chunk < plan.layers[0].size(); ++chunk) {
    for (std::size_t stage = 0; stage < modes.size(); ++stage) {
      for (int left = plan.layers[stage][chunk]; left > 0; --left) {
        plan.recompute.push_back(modes[stage][taken[stage]++]);
      }
    }
  }
  if (count_recomputed(plan.recompute) == 0) plan.recompute.clear();
  return plan;
}

std::string write_stage(const std::vector<int>& chunks, const std::vector<Recompute>& modes) {
  std::string text = fmt::format(R"("layers": {}, "recomputed": {})", modes.size(), count_recomputed(modes));
  if (chunks.size() > 1) text += fmt::format(R"(, "chunks": [{}])", fmt::join(chunks, ", "));
  if (count_recomputed(modes) == 0) return text;
  std::vector<std::string_view> names(modes.size());
  std::ranges::transform(modes, names.begin(), [](Recompute mode) { return to_string(mode); });
  return text + fmt::format(R"(, "recompute": ["{}"])", fmt::join(names, R"(", ")"));
}

}  // namespace
}  // namespace collectives::detail

namespace collectives::pipeline {

std::string to_json(const Plan& plan) {
  validate(plan);
  std::vector<std::vector<Recompute>> modes(plan.layers.size());
  for (std::size_t chunk = 0, index = 0; chunk < plan.layers[0].size(); ++chunk) {
    for (std::size_t stage = 0; stage < modes.size(); ++stage) {
      for (int left = plan.layers[stage][chunk]; left > 0; --left) {
        modes[stage].push_back(plan.recompute.empty() ? Recompute::none : plan.recompute[index++]);
      }
    }
  }
  std::string text = fmt::format(R"({{"version": {}, "schedule": "{}", "micro_batches": {}, "stages": [)",
                                 detail::plan_file_version, to_string(plan.schedule), plan.micro_batches);
  for (std::size_t stage = 0; stage < modes.size(); ++stage) {
    text += fmt::format("{}\n  {{{}}}", stage == 0 ? "" : ",",
                        detail::write_stage(plan.layers[stage], modes[stage]));
  }
  return text + "\n]}\n";
}

Plan parse_plan(std::string_view json, std::string_view source) {
  try {
    // The parser would take it for the end of the text.
    if (const std::size_t at = json.find('\0'); at != std::string_view::npos) {
      detail::throw_invalid("byte {} is zero, but it must be JSON in UTF-8", at);
    }
    const nlohmann::json root = nlohmann::json::parse(json);
    return detail::read_plan({&root, ""});
  } catch (const nlohmann::json::exception& error) {
    // What follows the semicolon quotes the input, at any length.
    const std::string_view what = error.what();
    const std::string_view reason = what.substr(what.find(' ') + 1);
    detail::throw_invalid("the plan {} is not JSON: {}", detail::quote(source),
                          reason.substr(0, std::min<std::size_t>(reason.find(';'), 200)));
  } catch (const Error& error) {
    detail::throw_invalid("the plan {} is wrong: {}", detail::quote(source), error.what());
  }
}

Plan load_plan(const std::string& path) {
  const detail::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 1; got != 0;) {
    got = file ? ::read(file.get(), block.data(), block.size()) : -1;
    if (got < 0 && (!file || errno != EINTR)) {
      const std::string reason = std::generic_category().message(errno);
      detail::throw_invalid("cannot read the plan {}: {}", detail::quote(path), reason);
    }
    text.append(block.data(), std::max<ssize_t>(got, 0));
    if (text.size() > detail::largest_plan_file) {
      detail::throw_invalid("the plan {} is larger than {} MiB", detail::quote(path),
                            detail::largest_plan_file >> 20);
    }
  }
  return parse_plan(text, path);
}

}  // namespace collectives::pipeline
