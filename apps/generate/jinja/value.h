// The values of a Jinja template, which act as Python's do.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::detail::jinja {

/// What the interpreter throws. Template adds the file and the line, and makes it an Error.
struct Failure {
  std::string message;
  int line = 0;
};
[[noreturn]] void fail(std::string message, int line = 0);
/// For a part of Jinja that is left out. `name` may be empty.
[[noreturn]] void refuse(std::string_view what, std::string_view name = {}, int line = 0);

/// Bounds a rendering's time and memory. Its unit is a byte that is read or made.
class Budget {
 public:
  /// The price of a step that handles no text.
  static constexpr std::size_t step = 32;

  explicit Budget(std::size_t bytes) noexcept : left_(bytes) {}
  void spend(std::size_t bytes);

 private:
  std::size_t left_;
};

class Value;
using List = std::vector<Value>;
using Dict = std::map<std::string, Value, std::less<>>;

/// Copies share their content, which only a namespace can change.
class Value {
 public:
  /// A generator is what `selectattr` gives: a list that is true even when it is empty.
  enum class Kind { undefined, none, boolean, integer, string, list, generator, dict, name_space, function };

  Value() = default;
  /// `name` is for messages.
  static Value undefined(std::string name);
  static Value none();
  static Value boolean(bool value);
  static Value integer(std::int64_t value);
  /// `text` is UTF-8.
  static Value string(std::string text);
  static Value list(List items, Kind kind = Kind::list);
  static Value dict(Dict members, Kind kind = Kind::dict);
  static Value function(std::string name);

  bool is(Kind kind) const noexcept { return kind_ == kind; }
  bool is_number() const noexcept { return is(Kind::integer) || is(Kind::boolean); }
  bool is_true() const noexcept;
  /// Such as "a string", for messages.
  std::string describe() const;

  // These fail on another kind.
  std::int64_t number() const;
  const std::string& text() const;
  const List& items() const;
  const Dict& members() const;
  /// Of a namespace.
  void assign(const std::string& name, const Value& value) const;

  /// As Python's str(). Containers are refused.
  std::string to_string() const;
  /// What a loop over it visits.
  List iterate(Budget& budget) const;
  bool equals(const Value& other, Budget& budget) const;

 private:
  explicit Value(Kind kind, std::int64_t number = 0) noexcept : kind_(kind), number_(number) {}
  Value(Kind kind, std::string text);
  [[noreturn]] void fail_for_want_of(std::string_view wanted) const;
  /// The depth of a container that holds this. Bounding it rules out cycles and deep recursion.
  int depth_of_holder() const;

  Kind kind_ = Kind::undefined;
  int depth_ = 0;
  std::int64_t number_ = 0;
  std::shared_ptr<const std::string> text_;
  std::shared_ptr<const List> items_;
  std::shared_ptr<Dict> members_;
};

using Kind = Value::Kind;

}  // namespace collectives::detail::jinja
