#include "planner/analyze/choice.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

/// Whether a label above this one passes the test. No model nests deeper than we look.
template <class Test>
bool has_ancestor(const LabelTable& names, const Label& label, const Test& test) {
  constexpr int deepest = 100;
  LabelId above = label.parent;
  for (int depth = 0; above != no_label && depth < deepest; ++depth, above = names.labels[above].parent) {
    if (test(names.labels[above])) return true;
  }
  return false;
}

bool lies_in_overhead(const LabelTable& names, const Label& label) {
  const auto updates_weights = [](const Label& scope) {
    return scope.text.starts_with("optimizer") || scope.text.starts_with("grad_") ||
           scope.text.starts_with("clip");
  };
  return names.family_of(label).is_overhead ||
         (label.is_scope && (updates_weights(label) || has_ancestor(names, label, updates_weights)));
}

/// In nn.Sequential(nn.Sequential(...), ...) the list and its blocks have one class, so the outermost match
/// would be the whole model. Such a list, and whatever of its class is beside it, gets another name.
void set_sequential_list_apart(LabelTable& names) {
  const auto is_sequential = [&](const Label& label) {
    return label.is_module && label.calls > 0 && names.family_of(label).name == "Sequential";
  };
  std::map<LabelId, int> blocks_in;
  double total = 0;
  for (const Label& label : names.labels) {
    if (!is_sequential(label)) continue;
    if (!has_ancestor(names, label, is_sequential)) total += label.time;
    if (label.parent != no_label && is_sequential(names.labels[label.parent])) ++blocks_in[label.parent];
  }
  // One of many alike is itself a block.
  const auto list = std::ranges::find_if(blocks_in, [&](const auto& entry) {
    const Label& holder = names.labels[entry.first];
    return entry.second > 1 && 2 * holder.time > total && !has_ancestor(names, holder, is_sequential);
  });
  if (list == blocks_in.end()) return;

  const LabelId above = names.labels[list->first].parent;
  const auto outer = static_cast<std::uint32_t>(names.families.size());
  names.families.push_back({.name = "outer Sequential", .is_end = true});
  std::multimap<std::pair<bool, Nanos>, Label*> blocks_first;
  for (Label& label : names.labels) {
    if (!is_sequential(label) || label.parent != above) continue;
    label.family = outer;
    if (label.wanted >= 0 && names.wanted()[label.wanted].name.ends_with("Sequential") &&
        names.wanted()[label.wanted].kind == LayerKind::body) {
      label.wanted = -1;
    }
  }
  for (Label& label : names.labels) {
    if (!is_sequential(label)) continue;
    const bool is_block = label.parent != no_label && names.labels[label.parent].family == outer;
    blocks_first.emplace(std::pair(!is_block, label.first), &label);
  }
  for (std::int32_t number = 0; const auto& [order, label] : blocks_first) label->index = number++;
}

struct BodyCandidate {
  std::uint32_t family = 0;
  double time = 0;
  int instances = 0;
  bool is_block = false;
  bool is_repeated = false;
  bool is_module = false;
  std::set<LabelId> parents{};

  /// The time, weighted so that blocks beat both the one module around them and the projections inside them.
  double score() const { return time * (!is_block ? 1 : is_repeated ? 3 : 1.2); }
};

/// Families that are called layer or block, and others with numbered instances side by side.
std::vector<BodyCandidate> list_body_candidates(const LabelTable& names) {
  std::map<std::pair<std::uint32_t, LabelId>, int> siblings;
  for (const Label& label : names.labels) {
    if (label.calls > 0 && label.index >= 0) ++siblings[{label.family, label.parent}];
  }
  std::map<std::uint32_t, BodyCandidate> by_family;
  for (const Label& label : names.labels) {
    const Family& family = names.family_of(label);
    if (label.calls == 0 || label.kind || family.is_dropped || family.is_end) continue;
    if (!family.is_block && (label.index < 0 || siblings[{label.family, label.parent}] < 2)) continue;
    const auto is_same_or_taken = [&](const Label& other) {
      return other.family == label.family || other.kind;
    };
    if (lies_in_overhead(names, label) || has_ancestor(names, label, is_same_or_taken)) continue;
    BodyCandidate& candidate = by_family[label.family];
    candidate.family = label.family;
    candidate.time += label.time;
    candidate.is_block = family.is_block;
    candidate.is_module = label.is_module;
    const std::int64_t holders = label.parent == no_label ? 1 : names.labels[label.parent].calls;
    candidate.is_repeated = ++candidate.instances > 1 || (label.index < 0 && label.calls > holders);
    candidate.parents.insert(label.parent);
  }
  std::vector<BodyCandidate> candidates;
  for (auto& [family, candidate] : by_family) {
    if (std::cmp_less_equal(candidate.instances, max_layer_instances))
      candidates.push_back(std::move(candidate));
  }
  return candidates;
}

/// The families of all that holds its instances.
std::set<std::uint32_t> families_around(const LabelTable& names, const BodyCandidate& candidate) {
  std::set<std::uint32_t> families;
  for (const LabelId parent : candidate.parents) {
    has_ancestor(names, {.text = {}, .parent = parent}, [&](const Label& above) {
      families.insert(above.family);
      return false;
    });
  }
  return families;
}

/// The best candidate, and other kinds of layer: those beside it, and blocks in modules of their own, such as
/// an encoder's before a decoder's.
void find_body(const LabelTable& names, LayerChoice& choice) {
  const std::vector<BodyCandidate> candidates = list_body_candidates(names);
  if (candidates.empty()) return;
  std::multimap<double, const BodyCandidate*> by_score;
  for (const BodyCandidate& candidate : candidates) by_score.emplace(-candidate.score(), &candidate);
  const BodyCandidate& best = *by_score.begin()->second;
  choice.is_plausible = best.is_block;
  std::set<std::uint32_t> taken;
  std::set<std::uint32_t> holders;
  for (const auto& entry : by_score) {
    const BodyCandidate& other = *entry.second;
    std::set<std::uint32_t> around = families_around(names, other);
    const bool is_beside =
        std::ranges::all_of(other.parents, [&](LabelId id) { return best.parents.contains(id); });
    const bool is_alike = best.is_block ? other.is_block : other.time >= best.time / 10;
    const bool is_apart =
        best.is_block && best.is_module && other.is_module && other.is_repeated &&
        !holders.contains(other.family) &&
        std::ranges::none_of(around, [&](std::uint32_t family) { return taken.contains(family); });
    if (!is_alike || !(is_beside || is_apart)) continue;
    choice.found_body.push_back(names.families[other.family].name);
    taken.insert(other.family);
    holders.merge(around);
  }
}

/// The outermost modules outside the body, the scopes beside it, or else spans named like a head or tail.
void find_ends(LabelTable& names, bool finds_head, bool finds_tail, LayerChoice& choice) {
  std::vector<bool> holds_layer(names.labels.size());
  Nanos body_start = max_trace_time;
  Nanos body_end = -max_trace_time;
  Nanos last_layer_start = -max_trace_time;
  std::set<LabelId> body_scopes;
  bool body_is_module = false;
  for (const Label& label : names.labels) {
    if (!label.kind || label.calls == 0) continue;
    const auto is_body = [](const Label& other) { return other.kind == LayerKind::body; };
    if (!is_body(label) && has_ancestor(names, label, is_body)) continue;
    for (LabelId id = label.parent; id != no_label && !holds_layer[id]; id = names.labels[id].parent) {
      holds_layer[id] = true;
    }
    if (!is_body(label)) continue;
    if (label.is_scope) body_scopes.insert(label.parent);
    body_end = std::max(body_end, label.last);
    body_start = std::min(body_start, label.first);
    last_layer_start = std::max(last_layer_start, label.first);
    body_is_module = body_is_module || label.is_module;
  }
  const bool has_body = body_start <= body_end;
  const auto qualifies = [&](const Label& label) {
    if (label.calls == 0 || holds_layer[&label - names.labels.data()] || lies_in_overhead(names, label))
      return false;
    if (body_is_module || (has_body && label.is_module)) return label.is_module;
    return names.family_of(label).is_end || (label.is_scope && body_scopes.contains(label.parent));
  };
  std::set<std::string> heads;
  std::set<std::string> tails;
  for (Label& label : names.labels) {
    if (label.kind || !qualifies(label)) continue;
    if (has_ancestor(names, label, [&](const Label& other) { return other.kind || qualifies(other); }))
      continue;
    const Family& family = names.family_of(label);
    // Graph compilers move some of a late scope's operators to the front.
    const bool is_early = has_body && label.first < body_start && (!label.is_scope || label.last < body_end);
    const bool is_head = family.is_embedding || is_early;
    if (!(is_head ? finds_head : finds_tail)) continue;
    label.kind = is_head ? LayerKind::head : LayerKind::tail;
    (is_head ? heads : tails).insert(family.name);
    if (!is_head && !label.is_scope && label.first < last_layer_start) choice.between.emplace(label.text);
  }
  choice.found_head.assign(heads.begin(), heads.end());
  choice.found_tail.assign(tails.begin(), tails.end());
}

}  // namespace

LayerChoice choose_layers(LabelTable& names, const std::vector<std::string>& body) {
  set_sequential_list_apart(names);
  for (Label& label : names.labels) {
    if (label.wanted >= 0) label.kind = names.wanted()[label.wanted].kind;
  }
  const auto finds = [&](LayerKind kind) {
    return std::ranges::count(names.wanted(), kind, &WantedName::kind) == 0;
  };
  LayerChoice choice{body, !body.empty(), {}, {}};
  if (finds(LayerKind::body) && body.empty()) find_body(names, choice);
  const std::set<std::string> found(choice.found_body.begin(), choice.found_body.end());
  for (Label& label : names.labels) {
    if (!label.kind && found.contains(names.family_of(label).name)) label.kind = LayerKind::body;
  }
  find_ends(names, finds(LayerKind::head), finds(LayerKind::tail), choice);
  return choice;
}

}  // namespace collectives::detail
