#include "planner/analyze/labels.h"

#include <fmt/core.h>

#include <algorithm>
#include <initializer_list>

#include "base/text.h"

namespace collectives::detail {
namespace {

constexpr std::size_t max_label_bytes = std::size_t{16} << 20;
constexpr std::string_view name_separators = " _.-#:/[]()";

bool is_name_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_name_letter(char letter) { return (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z'; }

std::string_view trim_name(std::string_view text) {
  text.remove_suffix(text.size() - (text.find_last_not_of(name_separators) + 1));
  text.remove_prefix(std::min(text.find_first_not_of("# "), text.size()));
  return text;
}

struct NumberInName {
  std::string_view before;
  std::string_view after{};
  std::int32_t value = -1;
};

/// The last run of digits that no letter follows: "Conv2d" has none.
NumberInName find_number(std::string_view text) {
  for (std::size_t end = text.size(); end > 0; --end) {
    if (!is_name_digit(text[end - 1])) continue;
    std::size_t begin = end;
    while (begin > 0 && is_name_digit(text[begin - 1])) --begin;
    if (end - begin <= 9 && (end == text.size() || !is_name_letter(text[end]))) {
      return {text.substr(0, begin), text.substr(end),
              static_cast<std::int32_t>(*parse_integer(text.substr(begin, end - begin)))};
    }
    end = begin + 1;
  }
  return {text};
}

bool has_any_word(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return text.find(word) != text.npos; });
}

Family describe_family(std::string name) {
  const std::string lower = to_lower_case(name);
  Family family{std::move(name)};
  const bool names_block = has_any_word(lower, {"layer", "block"});
  family.is_embedding = has_any_word(lower, {"embed", "wte", "wpe"});
  family.is_end = family.is_embedding || (!lower.ends_with("block") &&
                                          has_any_word(lower, {"head", "tail", "norm", "ln_f", "logit",
                                                               "loss", "output", "pooler", "classifier"}));
  family.is_overhead =
      has_any_word(lower, {"backward", "optimizer", "gradient", "_grad", "gradreduc", "clipby", "nccl",
                           "gloo", "hccl", "::", "profiler", "blocking", "blocked"}) ||
      (!names_block && !family.is_end &&
       has_any_word(lower, {"step", "iter", "epoch", "microbatch", "micro_batch", "stream"}));
  family.is_block = names_block && !family.is_end && !family.is_overhead;
  if (!has_any_word(lower, {"forward"}) && has_any_word(lower, {"backward"}))
    family.region = LayerPass::backward;
  if (lower.starts_with("recomput")) family.region = LayerPass::recompute;
  return family;
}

}  // namespace

std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = is_name_letter(letter) ? static_cast<char>(letter | 0x20) : letter;
  return lower;
}

NameParts split_name(std::string_view name) {
  // MindSpore joins a cell's attribute and its class, which starts with a capital.
  if (const std::size_t dash = name.find('-'); dash > 0 && dash != name.npos && dash + 1 < name.size()) {
    const std::string_view attribute = name.substr(0, dash);
    const std::string_view type = name.substr(dash + 1);
    const bool is_number = std::ranges::all_of(attribute, is_name_digit);
    const bool is_cell = type[0] >= 'A' && type[0] <= 'Z' && type.find_first_of(" .-/") == type.npos &&
                         attribute.find_first_of(" ./:") == attribute.npos;
    if (is_number || is_cell) return {std::string(type), find_number(attribute).value, attribute};
  }
  const NumberInName number = find_number(name);
  const std::string_view stem = trim_name(number.before);
  if (number.value < 0 || stem.empty()) return {std::string(name)};
  NameParts parts{std::string(stem), number.value};
  std::string_view rest = trim_name(number.after);
  rest.remove_prefix(std::min(rest.find_first_not_of(name_separators), rest.size()));
  if (rest == "backward" || rest == "bwd") {
    parts.pass = LayerPass::backward;
  } else if (!rest.empty() && rest != "forward" && rest != "fwd") {
    parts.family = fmt::format("{}*{}", number.before, number.after);
  }
  return parts;
}

std::uint32_t TextIndex::find(std::string_view text) const {
  const auto hash = static_cast<std::uint32_t>(std::hash<std::string_view>()(text));
  if (!filter_[hash >> (32 - filter_bits)]) return no_label;
  for (std::size_t index = hash;; ++index) {
    const Slot slot = slots_[index & (slots_.size() - 1)];
    if (slot.entry == 0) return no_label;
    if (slot.hash == hash && entries_[slot.entry - 1].first == text) return entries_[slot.entry - 1].second;
  }
}

void TextIndex::add(std::string_view text, std::uint32_t number) {
  entries_.emplace_back(text, number);
  if (2 * entries_.size() > slots_.size()) {
    for (const Slot slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.entry != 0) place(slot);
    }
  }
  place({static_cast<std::uint32_t>(std::hash<std::string_view>()(text)),
         static_cast<std::uint32_t>(entries_.size())});
}

void TextIndex::place(Slot slot) {
  filter_[slot.hash >> (32 - filter_bits)] = true;
  std::size_t index = slot.hash;
  while (slots_[index & (slots_.size() - 1)].entry != 0) ++index;
  slots_[index & (slots_.size() - 1)] = slot;
}

bool LabelTable::may_be_wanted(std::string_view name) const {
  return std::ranges::any_of(wanted_, [&](const WantedName& wanted) {
    return name.find(std::string_view(wanted.name).substr(0, wanted.name.find('*'))) != name.npos;
  });
}

int LabelTable::find_wanted(std::string_view key, std::string_view text, const NameParts& parts) const {
  const std::string_view family = parts.family;
  const auto found = std::ranges::find_if(wanted_, [&](const WantedName& wanted) {
    const std::string_view name = wanted.name;
    return name == key || name == text || name == family || name == parts.attribute ||
           name == family.substr(family.rfind('.') + 1) ||
           (key.starts_with(module_prefix) && name.starts_with(module_prefix) &&
            name.substr(module_prefix.size()) == family);
  });
  return found == wanted_.end() ? -1 : static_cast<int>(found - wanted_.begin());
}

const std::string& LabelTable::name_of(const Label& label) const {
  return label.wanted >= 0 ? wanted_[label.wanted].name : family_of(label).name;
}

bool LabelTable::is_full(std::size_t times) const {
  return labels.size() >= times * max_labels || key_bytes_ >= times * max_label_bytes;
}

LabelId LabelTable::add(std::string_view name) {
  if (const LabelId id = names_.find(name); id != no_label) {
    return family_of(labels[id]).is_dropped && labels[id].wanted < 0 ? no_label : id;
  }
  const bool is_module = name.starts_with(module_prefix);
  if (is_full(1) && !may_be_wanted(name)) {
    // What looks like a layer gets as much room again.
    if (is_full(2) || !(is_module || has_any_word(name, {"ayer", "lock"}))) {
      overflowed = true;
      return no_label;
    }
  }
  return insert(name, is_module ? module_prefix.size() : 0, no_label, false);
}

LabelId LabelTable::add_scope(std::string_view path) {
  if (const LabelId id = scopes_.find(path); id != no_label) return id;
  LabelId scope = no_label;
  for (std::size_t begin = 0; begin <= path.size();) {
    const std::string_view prefix = path.substr(0, path.find('/', begin));
    if (is_full(5)) throw BadEvent("the trace has too many different scope paths");
    const LabelId known = scopes_.find(prefix);
    scope = known != no_label ? known : insert(prefix, begin, scope, true);
    begin = prefix.size() + 1;
  }
  return scope;
}

LabelId LabelTable::insert(std::string_view key, std::size_t text_offset, LabelId parent, bool is_scope) {
  NameParts parts = split_name(key.substr(text_offset));
  const int wanted = find_wanted(key, key.substr(text_offset), parts);
  if (wanted < 0 && !is_scope && is_full(2)) return no_label;
  std::uint32_t family_id = family_ids_.find(parts.family);
  if (family_id == no_label) {
    family_id = families.size();
    families.push_back(describe_family(std::move(parts.family)));
    family_ids_.add(families.back().name, family_id);
  }
  Family& family = families[family_id];
  family.is_wanted = family.is_wanted || wanted >= 0;
  if (!is_scope && family.labels >= max_layer_instances) {
    if (wanted >= 0) {
      throw BadEvent(
          fmt::format("{} matches more than {} layers", quote(wanted_[wanted].name), max_layer_instances));
    }
    family.is_dropped = true;
  }
  if (family.is_dropped && wanted < 0 && !is_scope) return no_label;
  ++family.labels;

  const std::string_view kept = keys_.emplace_back(key);
  key_bytes_ += key.size();
  labels.push_back({.text = kept.substr(text_offset),
                    .family = family_id,
                    .index = parts.index,
                    .pass = parts.pass,
                    .is_module = !is_scope && text_offset != 0,
                    .is_scope = is_scope,
                    .parent = parent,
                    .wanted = wanted});
  const auto id = static_cast<LabelId>(labels.size() - 1);
  (is_scope ? scopes_ : names_).add(kept, id);
  return id;
}

}  // namespace collectives::detail
