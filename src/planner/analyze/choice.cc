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

bool is_sequential(const LabelTable& names, const Label& label) {
  return label.is_module && label.calls > 0 && names.family_of(label).name == "Sequential";
}

/// The one Sequential that lists others and takes most of their time. Several of those would be the blocks.
const Label* find_sequential_list(const LabelTable& names) {
  const auto sequential = [&](const Label& label) { return is_sequential(names, label); };
  std::map<const Label*, int> blocks_in;
  double total = 0;
  for (const Label& label : names.labels) {
    if (!sequential(label)) continue;
    if (!has_ancestor(names, label, sequential)) total += label.time;
    if (label.parent != no_label && sequential(names.labels[label.parent]))
      ++blocks_in[&names.labels[label.parent]];
  }
  std::erase_if(blocks_in, [](const auto& entry) { return entry.second < 2; });
  std::vector<const Label*> lists;
  for (const auto& [holder, blocks] : blocks_in) {
    if (!has_ancestor(names, *holder, [&](const Label& above) { return blocks_in.contains(&above); }))
      lists.push_back(holder);
  }
  return lists.size() == 1 && 2 * lists[0]->time > total ? lists[0] : nullptr;
}

/// In nn.Sequential(nn.Sequential(...), ...) the list and its blocks have one class, so the outermost match
/// would be the whole model. Those that are not inside the list get another name, and its blocks count from
/// 0.
void set_sequential_list_apart(LabelTable& names) {
  const Label* const list = find_sequential_list(names);
  if (list == nullptr) return;
  const auto outer = static_cast<std::uint32_t>(names.families.size());
  const std::string& name =
      names.families.emplace_back(Family{.name = "outer Sequential", .is_end = true}).name;
  const std::span wanted = names.wanted();
  const auto asked_for = std::ranges::find(wanted, name, &WantedName::name);
  std::multimap<std::pair<bool, Nanos>, Label*> blocks_first;
  for (Label& label : names.labels) {
    if (!is_sequential(names, label)) continue;
    if (has_ancestor(names, label, [&](const Label& above) { return &above == list; })) {
      blocks_first.emplace(std::pair(&names.labels[label.parent] != list, label.first), &label);
      continue;
    }
    label.family = outer;
    if (label.wanted >= 0 && wanted[label.wanted].kind == LayerKind::body &&
        wanted[label.wanted].name.ends_with("Sequential")) {
      label.wanted = -1;
    }
    const bool holds_blocks =
        &label == list || has_ancestor(names, *list, [&](const Label& above) { return &above == &label; });
    if (label.wanted < 0 && asked_for != wanted.end() && !holds_blocks)
      label.wanted = static_cast<int>(asked_for - wanted.begin());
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
  /// All that speaks for it is that it is called more often than the embedding beside it.
  bool is_only_shared = true;
  std::set<LabelId> parents{};

  /// The time, weighted so that blocks beat both the one module around them and the projections inside them.
  double score() const { return time * (!is_block ? 1 : is_repeated ? 3 : 1.2); }
};

/// Families that are called layer or block, others with numbered instances side by side, and modules that a
/// model calls again and again.
std::vector<BodyCandidate> list_body_candidates(const LabelTable& names) {
  std::map<std::pair<std::uint32_t, LabelId>, int> siblings;
  std::map<LabelId, std::int64_t> embedding_calls;
  for (const Label& label : names.labels) {
    if (label.calls > 0 && label.index >= 0) ++siblings[{label.family, label.parent}];
    if (label.calls > 0 && names.family_of(label).is_embedding) {
      embedding_calls[label.parent] = std::max(embedding_calls[label.parent], label.calls);
    }
  }
  std::map<std::uint32_t, BodyCandidate> by_family;
  for (const Label& label : names.labels) {
    const Family& family = names.family_of(label);
    if (label.calls == 0 || label.kind || family.is_dropped || family.is_end) continue;
    const bool is_listed =
        family.is_block || (label.index >= 0 && siblings[{label.family, label.parent}] >= 2);
    const auto embedding = embedding_calls.find(label.parent);
    const bool is_shared =
        label.is_module && embedding != embedding_calls.end() && label.calls >= 2 * embedding->second;
    if (!is_listed && !is_shared) continue;
    const auto is_same_or_taken = [&](const Label& other) {
      return other.family == label.family || other.kind;
    };
    if (lies_in_overhead(names, label) || has_ancestor(names, label, is_same_or_taken)) continue;
    BodyCandidate& candidate = by_family[label.family];
    candidate.family = label.family;
    candidate.time += label.time;
    candidate.is_block = family.is_block;
    candidate.is_module = label.is_module;
    candidate.is_only_shared = candidate.is_only_shared && !is_listed;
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
    if (other.is_only_shared && &other != &best) continue;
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
