#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/json_file.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

std::vector<JsonField> children_of(const JsonNode& node) {
  return {node.children.begin(), node.children.end()};
}

std::string step_name(const JsonNode& parent, std::string_view key, std::size_t index) {
  if (parent.kind == JsonKind::list) return fmt::format("[{}]", index);
  const bool plain = !key.empty() && key.size() < 100 && std::ranges::all_of(key, is_name_character);
  if (!plain) return fmt::format("[{}]", quote_briefly(key));
  return fmt::format("{}{}", parent.parent != nullptr ? "." : "", key);
}

}  // namespace

std::string quote_briefly(std::string_view text) {
  constexpr std::size_t longest = 100;
  return quote(repair_utf8(text.substr(0, longest))) + (text.size() > longest ? "..." : "");
}

const JsonNode& JsonField::expect(JsonKind kind, std::string_view description) const {
  if (!is(kind)) reject("it must be {}", description);
  return *node_;
}

JsonField JsonField::operator[](std::string_view key) const {
  for (const JsonNode& child : expect(JsonKind::object, "an object").children) {
    if (child.key == key) return JsonField(child);
  }
  return {node_, key};
}

std::vector<JsonField> JsonField::members() const {
  return children_of(expect(JsonKind::object, "an object"));
}
std::vector<JsonField> JsonField::items() const { return children_of(expect(JsonKind::list, "a list")); }
bool JsonField::boolean() const { return expect(JsonKind::boolean, "true or false").integer != 0; }
const std::string& JsonField::text() const { return expect(JsonKind::text, "a string").text; }

std::int64_t JsonField::integer(std::int64_t least, std::int64_t most) const {
  if (!is(JsonKind::integer) || node_->integer < least || node_->integer > most) {
    reject("it must be an integer from {} to {}", least, most);
  }
  return node_->integer;
}

double JsonField::number() const {
  return is(JsonKind::integer) ? node_->real : expect(JsonKind::real, "a number").real;
}

double JsonField::number(double least, double most) const {
  const double value = number();
  if (value < least || value > most) reject("it must be from {} to {}", least, most);
  return value;
}

const std::string& JsonField::choice(std::initializer_list<std::string_view> supported) const {
  if (!is(JsonKind::text) || std::ranges::find(supported, node_->text) == supported.end()) {
    reject("only \"{}\" {} supported", fmt::join(std::span(supported), "\", \""),
           supported.size() == 1 ? "is" : "are");
  }
  return node_->text;
}

void JsonField::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const JsonField& member : members()) {
    if (std::ranges::find(keys, member.key()) != keys.end()) continue;
    member.reject("the supported fields are {}", fmt::join(std::span(keys), ", "));
  }
}

bool JsonField::is_off() const noexcept {
  return missing() ||
         (node_->integer == 0 && node_->real == 0 && node_->text.empty() && node_->children.empty());
}

void JsonField::require_off() const {
  if (!is_off()) reject("that option is not supported");
}

std::string JsonField::shown() const {
  if (missing()) return "missing";
  switch (node_->kind) {
    case JsonKind::null:
      return "null";
    case JsonKind::boolean:
      return boolean() ? "true" : "false";
    case JsonKind::integer:
      return std::to_string(node_->integer);
    case JsonKind::real: {
      const std::string digits = fmt::to_string(node_->real);
      return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
    }
    case JsonKind::text:
      return quote_briefly(node_->text);
    case JsonKind::list:
      return "a list";
    case JsonKind::object:
      break;
  }
  return "an object";
}

void JsonField::reject_with(std::string_view objection) const {
  if (parent_ == nullptr) throw_invalid("{}: its content is {}, but {}", key_, shown(), objection);
  std::string name = step_name(*parent_, key_, missing() ? 0 : node_->index);
  const JsonNode* above = parent_;
  for (; above->parent != nullptr; above = above->parent) {
    name.insert(0, step_name(*above->parent, above->key, above->index));
  }
  throw_invalid("{}: {} is {}, but {}", above->key, name, shown(), objection);
}

}  // namespace collectives::detail
