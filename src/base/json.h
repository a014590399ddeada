// Reading the small JSON files that people edit: plans, layer costs and layer names.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/text.h"

namespace collectives::detail {

/// A value, or the lack of one, and what an error calls it. Asking for another type than it has throws
/// invalid_argument, and so does reading a member whose key appears twice.
class JsonValue {
 public:
  /// Takes NaN and Infinity, which Python writes bare, as strings, so that an error can name their field.
  static JsonValue parse(std::string_view text);

  /// Whether it is present.
  explicit operator bool() const noexcept { return value_ != nullptr; }
  bool is_object() const noexcept;
  /// Such as "stages[0].layers".
  std::string name() const;
  /// The same value, whose members are called "<key> of <owner>".
  JsonValue known_as(std::string_view owner) const;

  JsonValue operator[](const std::string& key) const;
  std::vector<std::pair<std::string, JsonValue>> members() const;
  std::vector<JsonValue> items() const;
  /// Throws if this object has a key that is none of `keys`, but looks like a misspelling of one.
  void refuse_near_misses(std::span<const std::string_view> keys) const;

  /// Empty for anything else.
  std::optional<double> number() const;
  /// 2.0 is one too.
  int whole_number(int least, int most) const;
  const std::string& text() const;
  /// As JSON on one line, with sorted keys. It must be present.
  std::string dump() const;

  /// Throws "<name> is <value>, but must be <wanted>".
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  struct Document;

  JsonValue inner(const nlohmann::json* value, std::string path) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
  std::string owner_;
};

/// Returns `read(root)`. Its errors and the parser's become "the <what> "<source>" is wrong: ...".
template <class Read>
auto read_json(std::string_view what, std::string_view source, std::string_view text, const Read& read) {
  try {
    return read(JsonValue::parse(text));
  } catch (const Error& error) {
    throw_invalid("the {} {} is wrong: {}", what, quote(source), error.what());
  }
}

/// All of a file or a pipe, up to 16 MiB. Throws invalid_argument naming "the <what>" and the path.
std::string read_small_file(std::string_view what, const std::string& path);

/// Whether adding, dropping, changing or swapping letters at most `typos` times turns `a` into `b`.
bool is_within_typos(std::string_view a, std::string_view b, std::size_t typos);

/// nlohmann's parser takes a zero byte for the end, and overlooks what follows. This says where `text`, which
/// starts at byte `offset`, has one, and is otherwise empty.
std::string describe_zero_byte(std::string_view text, std::uint64_t offset = 0);
/// The place and the reason in one of that parser's exceptions.
std::string describe_json_error(const std::exception& error);

}  // namespace collectives::detail
