// The names in a trace, and what they say about the spans that bear them.
#pragma once

#include <collectives/layer.h>

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "planner/analyze/event.h"

namespace collectives::detail {

inline constexpr std::size_t max_name_bytes = 4096;
inline constexpr std::size_t max_labels = 100'000;
/// More instances than this are operators or requests, not layers.
inline constexpr std::size_t max_layer_instances = 10'000;
inline constexpr std::string_view module_prefix = "nn.Module: ";

using LabelId = std::uint32_t;
inline constexpr LabelId no_label = std::numeric_limits<LabelId>::max();

enum class LayerPass : std::uint8_t { forward, backward, recompute, outside };

/// A name that the user asked for.
struct WantedName {
  std::string name;
  pipeline::LayerKind kind = pipeline::LayerKind::body;
  /// For errors: a flag or a file.
  std::string source{};
  /// How many layers the model has, or 0.
  int count = 0;
};

/// "42-Block", "Block_42" and "Block.42.forward" are all instance 42 of "Block".
struct NameParts {
  std::string family;
  std::int32_t index = -1;
  /// The "lm_head" of "lm_head-Linear".
  std::string_view attribute{};
  LayerPass pass = LayerPass::forward;
};
NameParts split_name(std::string_view name);

std::string to_lower_case(std::string_view text);

/// Names that differ only in their number.
struct Family {
  std::string name;
  /// By its words: a layer or block; an embedding; some head or tail; work that is no part of the model.
  bool is_block = false;
  bool is_embedding = false;
  bool is_end = false;
  bool is_overhead = false;
  /// The pass that the spans inside it belong to.
  LayerPass region = LayerPass::forward;
  bool is_wanted = false;
  bool is_dropped = false;
  std::size_t labels = 0;
};

/// One name, or one scope of a MindSpore path.
struct Label {
  /// Without module_prefix and enclosing scopes.
  std::string_view text;
  std::uint32_t family = 0;
  std::int32_t index = -1;
  LayerPass pass = LayerPass::forward;
  bool is_module = false;
  bool is_scope = false;
  /// The enclosing scope, or the span that it was first seen in.
  LabelId parent = no_label;
  /// The label's place among the wanted names, or -1.
  int wanted = -1;

  // Of its forward spans.
  std::int64_t calls = 0;
  double time = 0;
  Nanos first = max_trace_time;
  Nanos last = -max_trace_time;

  /// Set if it is a layer.
  std::optional<pipeline::LayerKind> kind{};
};

/// Finds a text's number. Most misses stay in the cache: on a trace whose names all differ, misses in a
/// std::unordered_map took 60% of the time.
class TextIndex {
 public:
  /// no_label if it is absent.
  std::uint32_t find(std::string_view text) const;
  /// `text` is new, and must outlive this.
  void add(std::string_view text, std::uint32_t number);

 private:
  struct Slot {
    std::uint32_t hash = 0;
    /// One more than an index into entries_.
    std::uint32_t entry = 0;
  };

  void place(Slot slot);

  static constexpr int filter_bits = 20;

  /// Which beginnings of a hash occur.
  std::vector<bool> filter_ = std::vector<bool>(1 << filter_bits);
  std::vector<Slot> slots_ = std::vector<Slot>(64);
  std::vector<std::pair<std::string_view, std::uint32_t>> entries_;
};

class LabelTable {
 public:
  explicit LabelTable(std::span<const WantedName> wanted) : wanted_(wanted) {}

  /// Returns no_label for a name that is not worth keeping.
  LabelId add(std::string_view name);
  /// For a path such as "Default/net/0-Block". Throws BadEvent when there are too many.
  LabelId add_scope(std::string_view path);
  /// Quick, and never false for a name that matches a wanted one.
  bool may_be_wanted(std::string_view name) const;

  Family& family_of(const Label& label) { return families[label.family]; }
  const Family& family_of(const Label& label) const { return families[label.family]; }
  /// What the costs call it.
  const std::string& name_of(const Label& label) const;
  std::span<const WantedName> wanted() const { return wanted_; }

  std::vector<Label> labels;
  std::deque<Family> families;
  /// Names were dropped for want of room.
  bool overflowed = false;

 private:
  bool is_full(std::size_t times) const;
  LabelId insert(std::string_view key, std::size_t text_offset, LabelId parent, bool is_scope);
  int find_wanted(std::string_view key, std::string_view text, const NameParts& parts) const;

  std::span<const WantedName> wanted_;
  std::deque<std::string> keys_;
  std::size_t key_bytes_ = 0;
  TextIndex names_;
  TextIndex scopes_;
  TextIndex family_ids_;
};

}  // namespace collectives::detail
