#include "jinja/operators.h"

#include <algorithm>

#include "jinja/strings.h"
#include "models/files/unicode.h"

namespace collectives::detail::jinja {
namespace {

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.is(Kind::string)) return find_part(whole.text(), part.text()) != std::string_view::npos;
  if (whole.is(Kind::dict)) return part.is(Kind::string) && whole.members().contains(part.text());
  return std::ranges::any_of(whole.iterate(budget),
                             [&](const Value& item) { return item.equals(part, budget); });
}

bool is_less(const Value& left, const Value& right) {
  return left.is(Kind::string) ? left.text() < right.text() : left.number() < right.number();
}

std::int64_t calculate(std::string_view symbol, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (symbol != "%") {
    refuse("the operator", symbol);
  } else if (right == 0) {
    fail("the template divides by zero");
  } else if (right != -1) {
    // Python's remainder has the divisor's sign.
    result = left % right;
    if (result != 0 && (result < 0) != (right < 0)) result += right;
  }
  if (overflows) refuse("an integer beyond 64 bits");
  return result;
}

/// The positions that a slice picks from a sequence.
struct Stride {
  Stride(std::size_t size, const Value& from, const Value& to, const Value& by) {
    const auto length = static_cast<std::int64_t>(size);
    step = by.is(Kind::none) ? 1 : std::clamp(by.number(), -length - 1, length + 1);
    if (step == 0) fail("a slice's step is zero");
    const std::int64_t lowest = step > 0 ? 0 : -1;
    const std::int64_t highest = lowest + length;
    const auto place = [&](const Value& bound, std::int64_t otherwise) {
      if (bound.is(Kind::none)) return otherwise;
      return std::clamp(bound.number() + (bound.number() < 0 ? length : 0), lowest, highest);
    };
    start = place(from, step > 0 ? lowest : highest);
    stop = place(to, step > 0 ? highest : lowest);
  }
  bool reaches(std::int64_t index) const { return step > 0 ? index < stop : index > stop; }

  std::int64_t start;
  std::int64_t stop;
  std::int64_t step;
};

std::string slice_text(std::string_view text, const Stride& stride) {
  std::string picked;
  std::int64_t index = 0;  // of the character at `offset`
  std::size_t offset = 0;
  for (std::int64_t wanted = stride.start; stride.reaches(wanted); wanted += stride.step) {
    for (; index < wanted; ++index) offset += first_character(text.substr(offset)).bytes;
    for (; index > wanted; --index) {
      while (is_continuation_byte(text[--offset])) {
      }
    }
    picked += text.substr(offset, first_character(text.substr(offset)).bytes);
  }
  return picked;
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right, Budget& budget) {
  if (symbol == "==" || symbol == "!=") return Value::boolean(left.equals(right, budget) == (symbol == "=="));
  if (symbol == "<" || symbol == ">=") return Value::boolean(is_less(left, right) == (symbol == "<"));
  if (symbol == ">" || symbol == "<=") return Value::boolean(is_less(right, left) == (symbol == ">"));
  if (symbol == "in") return Value::boolean(contains(right, left, budget));
  if (symbol == "~") return Value::string(left.to_string() + right.to_string());
  if (symbol == "+" && left.is(Kind::string)) return Value::string(left.text() + right.text());
  if (symbol == "+" && left.is(Kind::list) && right.is(Kind::list)) {
    List both = left.iterate(budget);
    for (Value& item : right.iterate(budget)) both.push_back(std::move(item));
    return Value::list(std::move(both));
  }
  if (!left.is_number() || !right.is_number()) {
    refuse(left.describe() + " " + std::string(symbol) + " " + right.describe());
  }
  return Value::integer(calculate(symbol, left.number(), right.number()));
}

Value get_item(const Value& object, const Value& key, Budget& budget) {
  if (object.is(Kind::undefined)) fail(object.describe() + " has no members");
  if (key.is(Kind::string) && (object.is(Kind::dict) || object.is(Kind::name_space))) {
    const auto found = object.members().find(key.text());
    if (found != object.members().end()) return found->second;
  } else if (key.is_number() && (object.is(Kind::list) || object.is(Kind::string))) {
    const auto length = static_cast<std::int64_t>(object.is(Kind::list) ? object.items().size()
                                                                        : count_characters(object.text()));
    const std::int64_t index = key.number() + (key.number() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      if (object.is(Kind::list)) return object.items()[index];
      return get_slice(object, Value::integer(index), Value::integer(index + 1), Value::none(), budget);
    }
  }
  return key.is(Kind::string) ? Value::undefined(key.text()) : Value();
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget) {
  if (object.is(Kind::string)) {
    return Value::string(
        slice_text(object.text(), Stride(count_characters(object.text()), start, stop, step)));
  }
  const Stride stride(object.items().size(), start, stop, step);
  List picked;
  for (std::int64_t index = stride.start; stride.reaches(index); index += stride.step) {
    budget.spend(sizeof(Value));
    picked.push_back(object.items()[index]);
  }
  return Value::list(std::move(picked));
}

}  // namespace collectives::detail::jinja
