#include "base/json.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <tuple>

#include "base/fd.h"

namespace collectives::detail {
namespace {

constexpr std::size_t largest_small_file = std::size_t{16} << 20;
/// Writing and copying a value recurse.
constexpr int deepest_json_value = 64;

bool is_non_finite(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (end != word.data() + word.size()) return false;
  const bool is_tiny = word.find('-', 1) != std::string_view::npos;
  return error == std::errc::result_out_of_range ? !is_tiny : !std::isfinite(value);
}

/// Also refuses what nests too deep, before the parser builds it.
std::string quote_non_finite(std::string_view json) {
  std::string text;
  std::string_view outermost;
  int depth = 0;
  for (std::size_t at = 0, end = 0; at < json.size(); at = end) {
    if (json[at] == '"') {
      for (end = at + 1; end < json.size() && json[end] != '"';) end += json[end] == '\\' ? 2 : 1;
      ++end;
    } else {
      end = std::max(json.find_first_of("\"{}[],: \t\r\n", at), at + 1);
    }
    const std::string_view word = json.substr(at, end - at);
    if (depth == 0) outermost = word == "[" ? "array" : "object";
    depth += word == "{" || word == "[" ? 1 : word == "}" || word == "]" ? -1 : 0;
    if (depth > deepest_json_value) {
      throw_invalid("the top level is an {} that nests more than {} deep", outermost, deepest_json_value);
    }
    text += is_non_finite(word) ? quote(word) : word;
  }
  return text;
}

/// The members of `root` whose key appears more than once in `text`, from which it was parsed.
std::set<const nlohmann::json*> find_repeated_members(const std::string& text, const nlohmann::json& root) {
  using Event = nlohmann::json::parse_event_t;
  struct Container {
    /// Null inside a value that a later one of the same key has replaced.
    const nlohmann::json* value;
    const nlohmann::json* member = nullptr;
    std::size_t items = 0;
    std::set<const nlohmann::json*> seen{};

    const nlohmann::json* next() {
      return value != nullptr && value->is_array() && items < value->size() ? &(*value)[items++] : member;
    }
  };
  std::vector<Container> open = {{.value = nullptr, .member = &root}};
  std::set<const nlohmann::json*> repeated;
  std::ignore = nlohmann::json::parse(text, [&](int, Event event, const nlohmann::json& parsed) {
    Container& top = open.back();
    if (event == Event::key) {
      const auto& key = parsed.get_ref<const std::string&>();
      top.member = top.value != nullptr && top.value->contains(key) ? &top.value->at(key) : nullptr;
      if (top.member != nullptr && !top.seen.insert(top.member).second) repeated.insert(top.member);
      return true;
    }
    if (event == Event::object_start || event == Event::array_start) {
      open.push_back({top.next()});
      return true;
    }
    event == Event::value ? static_cast<void>(top.next()) : open.pop_back();
    // With a callback, the parser takes quadratic time on a list whose objects are kept.
    return false;
  });
  return repeated;
}

/// In lower case and without spaces or punctuation.
std::string letters_of_key(std::string_view key) {
  std::string letters;
  for (const unsigned char letter : key) {
    if (std::isalnum(letter) != 0) letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

}  // namespace

struct JsonValue::Document {
  explicit Document(const std::string& text)
      : root(nlohmann::json::parse(text)), repeated(find_repeated_members(text, root)) {}

  nlohmann::json root;
  std::set<const nlohmann::json*> repeated;
};

JsonValue JsonValue::parse(std::string_view text) {
  if (const std::string zero = describe_zero_byte(text); !zero.empty()) {
    throw_invalid("it is not JSON in UTF-8: {}", zero);
  }
  JsonValue root;
  try {
    root.document_ = std::make_shared<const Document>(quote_non_finite(text));
    root.value_ = &root.document_->root;
  } catch (const nlohmann::json::exception& error) {
    throw_invalid("it is not JSON: {}", describe_json_error(error));
  }
  return root;
}

bool JsonValue::is_object() const noexcept { return value_ && value_->is_object(); }

std::string JsonValue::name() const {
  if (path_.empty()) return owner_.empty() ? "the top level" : owner_;
  return owner_.empty() ? path_ : fmt::format("{} of {}", path_, owner_);
}

JsonValue JsonValue::known_as(std::string_view owner) const {
  JsonValue same = inner(value_, "");
  same.owner_ = owner;
  return same;
}

JsonValue JsonValue::inner(const nlohmann::json* value, std::string path) const {
  JsonValue result;
  result.document_ = document_;
  result.value_ = value;
  result.path_ = std::move(path);
  result.owner_ = owner_;
  if (document_->repeated.contains(value)) throw_invalid("{} is given twice; keep one", result.name());
  return result;
}

JsonValue JsonValue::operator[](const std::string& key) const {
  if (!is_object()) refuse("an object");
  const auto found = value_->find(key);
  return inner(found == value_->end() ? nullptr : &*found, path_.empty() ? key : path_ + "." + key);
}

std::vector<std::pair<std::string, JsonValue>> JsonValue::members() const {
  if (!is_object()) refuse("an object");
  std::vector<std::pair<std::string, JsonValue>> list;
  list.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    list.emplace_back(key, inner(&value, fmt::format("{}[{}]", path_, quote(key))));
  }
  return list;
}

std::vector<JsonValue> JsonValue::items() const {
  if (!value_ || !value_->is_array()) refuse("an array");
  std::vector<JsonValue> list;
  list.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    list.push_back(inner(&item, fmt::format("{}[{}]", path_, list.size())));
  }
  return list;
}

void JsonValue::refuse_near_misses(std::span<const std::string_view> keys) const {
  // A shorter key is one letter away from real words, as "type" is from "dtype".
  constexpr std::size_t long_key = 10;
  if (!is_object()) refuse("an object");
  for (const auto& [found, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    if (std::ranges::find(keys, found) != keys.end()) continue;
    const std::string letters = letters_of_key(found);
    for (const std::size_t typos : {0, 1, 2}) {
      for (const std::string_view key : keys) {
        const std::string wanted = letters_of_key(key);
        if (wanted.size() < long_key && (typos > 1 || value_->contains(std::string(key)))) continue;
        if (!is_within_typos(letters, wanted, typos)) continue;
        throw_invalid("{} has the unknown key {}; did you mean {}?", name(), quote(found), quote(key));
      }
    }
  }
}

std::optional<double> JsonValue::number() const {
  return value_ && value_->is_number() ? std::optional(value_->get<double>()) : std::nullopt;
}

int JsonValue::whole_number(int least, int most) const {
  const double value = number().value_or(least - 1.0);
  if (value < least || value > most || value != std::floor(value)) {
    refuse(least == most ? std::to_string(least) : fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int>(value);
}

const std::string& JsonValue::text() const {
  if (!value_ || !value_->is_string()) refuse("a string");
  return value_->get_ref<const std::string&>();
}

std::string JsonValue::dump() const { return value_->dump(); }

void JsonValue::refuse(std::string_view wanted) const {
  const std::string found = !value_                   ? "missing"
                            : value_->is_structured() ? fmt::format("an {}", value_->type_name())
                                                      : value_->dump(-1, ' ', true).substr(0, 60);
  throw_invalid("{} is {}, but must be {}", name(), found, wanted);
}

std::string read_small_file(std::string_view what, const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 1; got != 0;) {
    got = file ? ::read(file.get(), block.data(), block.size()) : -1;
    if (got < 0 && (!file || errno != EINTR)) {
      const std::string reason = std::generic_category().message(errno);
      throw_invalid("cannot read the {} {}: {}", what, quote(path), reason);
    }
    text.append(block.data(), std::max<ssize_t>(got, 0));
    if (text.size() > largest_small_file) {
      throw_invalid("the {} {} is larger than {} MiB", what, quote(path), largest_small_file >> 20);
    }
  }
  return text;
}

bool is_within_typos(std::string_view a, std::string_view b, std::size_t typos) {
  const auto [rest_of_a, rest_of_b] = std::ranges::mismatch(a, b);
  a = {rest_of_a, a.end()};
  b = {rest_of_b, b.end()};
  if (a.empty() || b.empty()) return a.size() + b.size() <= typos;
  const auto matches_after = [&](std::size_t of_a, std::size_t of_b) {
    return typos > 0 && is_within_typos(a.substr(of_a), b.substr(of_b), typos - 1);
  };
  const bool is_swap = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return matches_after(1, 1) || matches_after(1, 0) || matches_after(0, 1) ||
         (is_swap && matches_after(2, 2));
}

std::string describe_zero_byte(std::string_view text, std::uint64_t offset) {
  const std::size_t zero = text.find('\0');
  return zero == std::string_view::npos ? "" : fmt::format("byte {} is zero", offset + zero);
}

std::string describe_json_error(const std::exception& error) {
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find(' ') + 1);  // the exception's name
  // What follows quotes the input, at any length and in any encoding.
  return std::string(reason.substr(0, std::min<std::size_t>(reason.find("; last read"), 200)));
}

}  // namespace collectives::detail
