#include "jinja/value.h"

#include <algorithm>
#include <array>

#include "jinja/strings.h"
#include "models/files/json_file.h"

namespace collectives::detail::jinja {

void fail(std::string message, int line) { throw Failure{std::move(message), line}; }

void refuse(std::string_view what, std::string_view name, int line) {
  fail(std::string(what) + (name.empty() ? "" : " " + quote_briefly(name)) + " is not supported", line);
}

void Budget::spend(std::size_t bytes) {
  if (bytes > left_) fail("the template does too much work");
  left_ -= bytes;
}

Value::Value(Kind kind, std::string text)
    : kind_(kind), text_(std::make_shared<const std::string>(std::move(text))) {}

Value Value::undefined(std::string name) { return {Kind::undefined, std::move(name)}; }
Value Value::none() { return Value(Kind::none); }
Value Value::boolean(bool value) { return Value(Kind::boolean, value ? 1 : 0); }
Value Value::integer(std::int64_t value) { return Value(Kind::integer, value); }
Value Value::string(std::string text) { return {Kind::string, std::move(text)}; }
Value Value::function(std::string name) { return {Kind::function, std::move(name)}; }

Value Value::list(List items, Kind kind) {
  Value list(kind);
  for (const Value& item : items) list.depth_ = std::max(list.depth_, item.depth_of_holder());
  list.items_ = std::make_shared<const List>(std::move(items));
  return list;
}

Value Value::dict(Dict members, Kind kind) {
  Value dict(kind);
  for (const auto& member : members) dict.depth_ = std::max(dict.depth_, member.second.depth_of_holder());
  dict.members_ = std::make_shared<Dict>(std::move(members));
  return dict;
}

int Value::depth_of_holder() const {
  constexpr int deepest = 32;
  if (is(Kind::name_space)) refuse("a namespace inside another value");
  if (depth_ == deepest) fail("a value is nested too deeply");
  return depth_ + 1;
}

bool Value::is_true() const noexcept {
  if (is(Kind::undefined) || is(Kind::none)) return false;
  if (is_number()) return number_ != 0;
  if (is(Kind::string)) return !text_->empty();
  if (is(Kind::list)) return !items_->empty();
  return !is(Kind::dict) || !members_->empty();
}

std::string Value::describe() const {
  if (is(Kind::undefined) && text_) return "the undefined " + quote_briefly(*text_);
  if (is(Kind::function)) return "the function " + *text_;
  constexpr std::array names = {"an undefined value", "none",     "a boolean",
                                "an integer",         "a string", "a list",
                                "a generator",        "a dict",   "a namespace"};
  return names.at(static_cast<std::size_t>(kind_));
}

void Value::fail_for_want_of(std::string_view wanted) const {
  fail(std::string(wanted) + " is needed, not " + describe());
}

std::int64_t Value::number() const {
  if (!is_number()) fail_for_want_of("an integer");
  return number_;
}

const std::string& Value::text() const {
  if (!is(Kind::string)) fail_for_want_of("a string");
  return *text_;
}

const List& Value::items() const {
  if (!items_) fail_for_want_of("a list");
  return *items_;
}

const Dict& Value::members() const {
  if (!members_) fail_for_want_of("a dict");
  return *members_;
}

void Value::assign(const std::string& name, const Value& value) const {
  if (!is(Kind::name_space)) fail_for_want_of("a namespace");
  value.depth_of_holder();
  (*members_)[name] = value;
}

std::string Value::to_string() const {
  if (is(Kind::undefined)) return {};
  if (is(Kind::none)) return "None";
  if (is(Kind::boolean)) return number_ != 0 ? "True" : "False";
  if (is(Kind::integer)) return std::to_string(number_);
  if (!is(Kind::string)) refuse("printing " + describe());
  return *text_;
}

List Value::iterate(Budget& budget) const {
  // A Dict does not keep Python's order of keys.
  if (is(Kind::dict)) refuse("iterating over a dict");
  if (is(Kind::undefined)) return {};
  if (!is(Kind::string)) {
    budget.spend(items().size() * sizeof(Value));
    return items();
  }
  budget.spend(text_->size() * 2 * sizeof(Value));
  List characters;
  for (std::string_view rest = *text_; !rest.empty();) {
    characters.push_back(string(std::string(take_character(rest))));
  }
  return characters;
}

bool Value::equals(const Value& other, Budget& budget) const {
  budget.spend(Budget::step);
  if (is_number() && other.is_number()) return number_ == other.number_;
  if (kind_ != other.kind_) return false;
  if (is(Kind::string) || is(Kind::function)) {
    budget.spend(std::min(text_->size(), other.text_->size()));
    return *text_ == *other.text_;
  }
  if (is(Kind::list)) {
    return std::ranges::equal(*items_, *other.items_,
                              [&](const Value& a, const Value& b) { return a.equals(b, budget); });
  }
  if (is(Kind::dict)) {
    return std::ranges::equal(*members_, *other.members_, [&](const auto& a, const auto& b) {
      return a.first == b.first && a.second.equals(b.second, budget);
    });
  }
  return items_ == other.items_ && members_ == other.members_;
}

}  // namespace collectives::detail::jinja
