// Reading JSON that nobody vouches for. Every error is invalid_argument, and names the file and the field.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "models/files/input_file.h"

namespace collectives::detail {

enum class JsonKind { null, boolean, integer, real, text, list, object };

struct JsonNode {
  const JsonNode* parent = nullptr;
  std::string key;  ///< The root's is the file's path.
  std::size_t index = 0;
  JsonKind kind = JsonKind::null;
  std::int64_t integer = 0;  ///< Also a boolean.
  double real = 0;           ///< Also an integer.
  std::string text;
  std::list<JsonNode> children;
};

/// A view of a value, or of the place where one is missing. Asking for another kind than it has throws.
class JsonField {
 public:
  explicit JsonField(const JsonNode& node) noexcept : node_(&node), parent_(node.parent), key_(node.key) {}

  bool missing() const noexcept { return node_ == nullptr; }
  bool is(JsonKind kind) const noexcept { return node_ != nullptr && node_->kind == kind; }
  /// Neither missing nor null.
  explicit operator bool() const noexcept { return !missing() && !is(JsonKind::null); }
  std::string_view key() const noexcept { return key_; }

  /// `key` must outlive the result.
  JsonField operator[](std::string_view key) const;
  std::vector<JsonField> members() const;
  std::vector<JsonField> items() const;

  bool boolean() const;
  bool boolean_or(bool otherwise) const { return *this ? boolean() : otherwise; }
  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double number() const;
  double number(double least, double most) const;
  const std::string& text() const;
  /// The text, which must be one of `supported`.
  const std::string& choice(std::initializer_list<std::string_view> supported) const;

  /// Refuses any other member.
  void allow_only(std::initializer_list<std::string_view> keys) const;
  /// Refuses anything but null, false, zero and an empty text, list or object.
  void require_off() const;
  bool is_off() const noexcept;

  /// The value as a message shows it.
  std::string shown() const;
  /// Throws "FILE: FIELD is VALUE, but <objection>".
  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> objection, Args&&... args) const {
    reject_with(fmt::format(objection, std::forward<Args>(args)...));
  }

 private:
  JsonField(const JsonNode* parent, std::string_view key) noexcept : parent_(parent), key_(key) {}

  const JsonNode& expect(JsonKind kind, std::string_view description) const;
  [[noreturn]] void reject_with(std::string_view objection) const;

  const JsonNode* node_ = nullptr;
  const JsonNode* parent_;
  std::string_view key_;
};

/// The lists and objects whose elements are handed over one by one rather than kept, by the two keys that
/// lead to each from the root.
using JsonConsumers = std::map<std::pair<std::string_view, std::string_view>, std::function<void(JsonField)>>;

/// An object, of bounded depth and size, in which no key is repeated.
class JsonFile {
 public:
  /// An object without members.
  JsonFile();
  explicit JsonFile(const std::filesystem::path& path, const JsonConsumers& consumers = {});
  JsonFile(const InputFile& file, std::uint64_t offset, std::uint64_t bytes);
  /// `origin` stands for the file in messages.
  static JsonFile from_text(const std::string& origin, const std::string& text);
  /// For a file that need not exist.
  static JsonFile or_empty(const std::filesystem::path& path) {
    return is_present(path) ? JsonFile(path) : JsonFile();
  }

  JsonField root() const noexcept { return JsonField(*root_); }

 private:
  std::unique_ptr<JsonNode> root_;
};

/// quote(), of the start of a long text.
std::string quote_briefly(std::string_view text);

}  // namespace collectives::detail
