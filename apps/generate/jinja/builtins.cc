#include "jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "base/text.h"
#include "jinja/operators.h"
#include "jinja/strings.h"
#include "models/files/unicode.h"

namespace collectives::detail::jinja {
namespace {

/// Whether the call is to `name`. If so it must have from `least` to `most` arguments, none of them named.
bool matches(const Call& call, std::string_view name, std::size_t least, std::size_t most) {
  if (call.name != name) return false;
  if (!call.keywords.empty()) refuse("the argument " + call.keywords.begin()->first + " of", name);
  if (call.arguments.size() < least || call.arguments.size() > most)
    refuse("this number of arguments to", name);
  return true;
}

Value stripped(std::string_view text, const Call& call, bool left, bool right) {
  std::optional<std::string_view> characters;
  if (call.arguments.size() > 1 && !call.arguments[1].is(Kind::none)) characters = call.arguments[1].text();
  if (left) text = strip_left(text, characters);
  return Value::string(std::string(right ? strip_right(text, characters) : text));
}

List split(std::string_view text, std::string_view separator, Budget& budget) {
  if (separator.empty()) refuse("an empty separator");
  for (List parts;;) {
    budget.spend(2 * sizeof(Value));
    const std::size_t end = find_part(text, separator);
    parts.push_back(Value::string(std::string(text.substr(0, end))));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + separator.size());
  }
}

Value join(const List& parts, std::string_view separator, Budget& budget) {
  std::string text;
  for (const Value& part : parts) {
    const std::string piece = part.to_string();
    budget.spend(separator.size() + piece.size());
    text.append(&part == parts.data() ? "" : separator).append(piece);
  }
  return Value::string(std::move(text));
}

std::size_t length_of(const Value& value) {
  if (value.is(Kind::undefined)) return 0;
  if (value.is(Kind::string)) return count_characters(value.text());
  return value.is(Kind::dict) ? value.members().size() : value.items().size();
}

/// The arguments are the items, an attribute, and perhaps a test with its argument.
Value select_by_attribute(const Call& call, bool wanted, Budget& budget) {
  const List& arguments = call.arguments;
  if (arguments[1].text().find('.') != std::string::npos) refuse("a dotted attribute in", call.name);
  List kept;
  for (Value& item : arguments[0].is_true() ? arguments[0].iterate(budget) : List()) {
    budget.spend(arguments[1].text().size());
    Call test{arguments.size() > 2 ? std::string_view(arguments[2].text()) : "",
              {get_item(item, arguments[1], budget)}};
    if (arguments.size() > 3) test.arguments.push_back(arguments[3]);
    const bool passes = arguments.size() > 2 ? apply_test(test, budget) : test.arguments[0].is_true();
    if (passes == wanted) kept.push_back(std::move(item));
  }
  return Value::list(std::move(kept), Kind::generator);
}

Value make_range(const List& arguments, Budget& budget) {
  const std::int64_t stop = arguments[arguments.size() > 1 ? 1 : 0].number();
  const std::int64_t step = arguments.size() > 2 ? arguments[2].number() : 1;
  if (step == 0) fail("a range's step is zero");
  List numbers;
  for (std::int64_t at = arguments.size() > 1 ? arguments[0].number() : 0;
       step > 0 ? at < stop : at > stop;) {
    budget.spend(sizeof(Value));
    numbers.push_back(Value::integer(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value::list(std::move(numbers));
}

Value format_local_time(const std::string& format, Budget& budget) {
  // Python gives these three another meaning than C does.
  for (const char* code : {"%f", "%z", "%Z"}) {
    if (format.find(code) != std::string::npos) refuse("the time format", code);
  }
  std::array<char, 1024> text{};
  budget.spend(text.size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
  const std::size_t size = std::strftime(text.data(), text.size(), format.c_str(), &local);
#pragma GCC diagnostic pop
  if (size == 0 && !format.empty()) refuse("the time format", format);
  return Value::string(repair_utf8({text.data(), size}));
}

}  // namespace

Value apply_filter(const Call& call, Budget& budget) {
  const Value& operand = call.arguments[0];
  if (matches(call, "trim", 1, 2)) return stripped(operand.to_string(), call, true, true);
  if (matches(call, "string", 1, 1)) return Value::string(operand.to_string());
  if (matches(call, "length", 1, 1)) return Value::integer(static_cast<std::int64_t>(length_of(operand)));
  if (matches(call, "list", 1, 1)) return Value::list(operand.iterate(budget));
  if (matches(call, "default", 2, 2)) return operand.is(Kind::undefined) ? call.arguments[1] : operand;
  if (matches(call, "selectattr", 2, 4)) return select_by_attribute(call, true, budget);
  if (matches(call, "rejectattr", 2, 4)) return select_by_attribute(call, false, budget);
  if (matches(call, "join", 1, 2)) {
    return join(operand.iterate(budget), call.arguments.size() > 1 ? call.arguments[1].to_string() : "",
                budget);
  }
  if (matches(call, "first", 1, 1) || matches(call, "last", 1, 1)) {
    const List items = operand.iterate(budget);
    if (items.empty()) return {};
    return call.name == "first" ? items.front() : items.back();
  }
  refuse("the filter", call.name);
}

bool apply_test(const Call& call, Budget& budget) {
  const Value& operand = call.arguments[0];
  if (matches(call, "defined", 1, 1)) return !operand.is(Kind::undefined);
  if (matches(call, "undefined", 1, 1)) return operand.is(Kind::undefined);
  if (matches(call, "none", 1, 1)) return operand.is(Kind::none);
  if (matches(call, "true", 1, 1)) return operand.is(Kind::boolean) && operand.is_true();
  if (matches(call, "false", 1, 1)) return operand.is(Kind::boolean) && !operand.is_true();
  if (matches(call, "string", 1, 1)) return operand.is(Kind::string);
  if (matches(call, "mapping", 1, 1)) return operand.is(Kind::dict);
  if (matches(call, "equalto", 2, 2)) return operand.equals(call.arguments[1], budget);
  if (matches(call, "iterable", 1, 1)) {
    return !operand.is(Kind::none) && !operand.is_number() && !operand.is(Kind::name_space) &&
           !operand.is(Kind::function);
  }
  refuse("the test", call.name);
}

Value call_method(const Call& call, Budget& budget) {
  const List& arguments = call.arguments;
  if (arguments[0].is(Kind::dict) && matches(call, "get", 2, 3)) {
    Value found = get_item(arguments[0], arguments[1], budget);
    if (!found.is(Kind::undefined)) return found;
    return arguments.size() > 2 ? arguments[2] : Value::none();
  }
  if (arguments[0].is(Kind::string)) {
    const std::string& text = arguments[0].text();
    if (matches(call, "strip", 1, 2)) return stripped(text, call, true, true);
    if (matches(call, "lstrip", 1, 2)) return stripped(text, call, true, false);
    if (matches(call, "rstrip", 1, 2)) return stripped(text, call, false, true);
    if (matches(call, "startswith", 2, 2)) return Value::boolean(text.starts_with(arguments[1].text()));
    if (matches(call, "endswith", 2, 2)) return Value::boolean(text.ends_with(arguments[1].text()));
    if (matches(call, "split", 2, 2)) return Value::list(split(text, arguments[1].text(), budget));
    if (matches(call, "replace", 3, 3)) {
      return join(split(text, arguments[1].text(), budget), arguments[2].text(), budget);
    }
  }
  refuse("the method " + quote(call.name) + " of " + arguments[0].describe());
}

Value call_function(const Call& call, Budget& budget) {
  if (call.name == "namespace" && call.arguments.empty()) return Value::dict(call.keywords, Kind::name_space);
  if (matches(call, "range", 1, 3)) return make_range(call.arguments, budget);
  if (matches(call, "strftime_now", 1, 1)) return format_local_time(call.arguments[0].text(), budget);
  if (matches(call, "raise_exception", 1, 1)) {
    fail("the template refuses these messages: " +
         quote(repair_utf8(call.arguments[0].to_string().substr(0, 500))));
  }
  refuse(call.name == "namespace" ? "an unnamed argument to" : "the function", call.name);
}

bool is_function(std::string_view name) {
  constexpr auto names = std::to_array<std::string_view>(
      {"namespace", "range", "strftime_now", "raise_exception", "dict", "cycler", "joiner", "lipsum"});
  return std::ranges::count(names, name) > 0;
}

}  // namespace collectives::detail::jinja
