#include "models/files/json_file.h"

#include <algorithm>
#include <istream>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <streambuf>

#include "base/errors.h"
#include "base/json.h"

namespace collectives::detail {
namespace {

// Real files nest 8 deep, and hold a few thousand values besides a vocabulary.
constexpr std::size_t deepest_json = 64;
constexpr std::size_t most_json_values = 1'000'000;
constexpr std::uint64_t largest_json = 100'000'000;  // the safetensors format's limit on a header

/// Feeds the parser a part of a file, so that the text is never in memory as a whole.
class FilePart : public std::streambuf {
 public:
  FilePart(const InputFile& file, std::uint64_t offset, std::uint64_t bytes)
      : file_(file), next_(offset), end_(offset + bytes) {}

 private:
  int_type underflow() override {
    if (next_ == end_) return traits_type::eof();
    chunk_ = file_.read_text(next_, std::min<std::uint64_t>(end_ - next_, 32768));
    if (const std::string zero = describe_zero_byte(chunk_, next_); !zero.empty()) {
      throw_invalid("{}: not valid JSON in UTF-8: {}", file_.path(), zero);
    }
    next_ += chunk_.size();
    setg(chunk_.data(), chunk_.data(), chunk_.data() + chunk_.size());
    return traits_type::to_int_type(chunk_[0]);
  }

  const InputFile& file_;
  std::uint64_t next_;
  std::uint64_t end_;
  std::string chunk_;
};

void refuse_repeated_keys(const JsonNode& object) {
  std::set<std::string_view> seen;
  for (const JsonNode& child : object.children) {
    if (!seen.insert(child.key).second) JsonField(child).reject("that field appears twice");
  }
}

/// nlohmann's SAX interface.
class TreeBuilder {
 public:
  TreeBuilder(JsonNode& root, const JsonConsumers& consumers) : root_(root), consumers_(consumers) {}

  bool null() { return finish(begin(JsonKind::null)); }
  bool boolean(bool value) { return add_number(JsonKind::boolean, value ? 1 : 0, 0); }
  bool number_integer(std::int64_t value) {
    return add_number(JsonKind::integer, value, static_cast<double>(value));
  }
  bool number_unsigned(std::uint64_t value) {
    if (value <= std::numeric_limits<std::int64_t>::max())
      return number_integer(static_cast<std::int64_t>(value));
    return add_number(JsonKind::real, 0, static_cast<double>(value));
  }
  bool number_float(double value, const std::string&) { return add_number(JsonKind::real, 0, value); }
  bool string(const std::string& value) {
    JsonNode& node = begin(JsonKind::text);
    node.text = value;
    return finish(node);
  }
  bool binary(const nlohmann::json::binary_t&) { return false; }  // text has none
  bool key(const std::string& name) {
    key_ = name;
    return true;
  }
  bool start_object(std::size_t) { return open(JsonKind::object); }
  bool start_array(std::size_t) { return open(JsonKind::list); }
  bool end_object() {
    refuse_repeated_keys(*open_.back().node);
    return end_array();
  }
  bool end_array() {
    const JsonNode& node = *open_.back().node;
    open_.pop_back();
    return finish(node);
  }
  bool parse_error(std::size_t, const std::string&, const std::exception& error) {
    throw_invalid("{}: not valid JSON: {}", root_.key, describe_json_error(error));
  }

 private:
  struct Container {
    JsonNode* node;
    const JsonConsumers::mapped_type* consumer;
    std::size_t values_outside;
    std::size_t children = 0;
  };

  JsonNode& begin(JsonKind kind) {
    if (++values_ > most_json_values) throw_invalid("{}: it has over {} values", root_.key, most_json_values);
    JsonNode* node = &root_;
    if (!open_.empty()) {
      Container& container = open_.back();
      node = &container.node->children.emplace_back();
      node->parent = container.node;
      node->index = container.children++;
      if (container.node->kind == JsonKind::object) node->key = std::move(key_);
    }
    node->kind = kind;
    return *node;
  }

  bool finish(const JsonNode& node) {
    if (open_.empty() || open_.back().consumer == nullptr) return true;
    const Container& container = open_.back();
    (*container.consumer)(JsonField(node));
    container.node->children.clear();
    values_ = container.values_outside;
    return true;
  }

  bool add_number(JsonKind kind, std::int64_t integer, double real) {
    JsonNode& node = begin(kind);
    node.integer = integer;
    node.real = real;
    return finish(node);
  }

  bool open(JsonKind kind) {
    if (open_.size() == deepest_json) throw_invalid("{}: it nests over {} deep", root_.key, deepest_json);
    JsonNode& node = begin(kind);
    open_.push_back({.node = &node, .consumer = consumer_of(node), .values_outside = values_});
    return true;
  }

  const JsonConsumers::mapped_type* consumer_of(const JsonNode& node) const {
    if (open_.size() != 2) return nullptr;
    const auto found = consumers_.find({node.parent->key, node.key});
    return found == consumers_.end() ? nullptr : &found->second;
  }

  JsonNode& root_;
  const JsonConsumers& consumers_;
  std::vector<Container> open_;
  std::string key_;
  std::size_t values_ = 0;
};

std::unique_ptr<JsonNode> parse_json(const std::string& origin, std::streambuf& text,
                                     const JsonConsumers& consumers) {
  auto root = std::make_unique<JsonNode>();
  root->key = origin;
  std::istream stream(&text);
  TreeBuilder builder(*root, consumers);
  nlohmann::json::sax_parse(stream, &builder);
  if (root->kind != JsonKind::object) JsonField(*root).reject("it must be an object");
  return root;
}

std::unique_ptr<JsonNode> parse_json(const InputFile& file, std::uint64_t offset, std::uint64_t bytes,
                                     const JsonConsumers& consumers) {
  if (bytes > largest_json) {
    throw_invalid("{}: it has {} bytes of JSON, but the limit is {}", file.path(), bytes, largest_json);
  }
  FilePart part(file, offset, bytes);
  return parse_json(file.path(), part, consumers);
}

}  // namespace

JsonFile::JsonFile() : root_(std::make_unique<JsonNode>()) { root_->kind = JsonKind::object; }

JsonFile::JsonFile(const std::filesystem::path& path, const JsonConsumers& consumers) {
  const InputFile file(path);
  root_ = parse_json(file, 0, file.size(), consumers);
}

JsonFile::JsonFile(const InputFile& file, std::uint64_t offset, std::uint64_t bytes)
    : root_(parse_json(file, offset, bytes, {})) {}

JsonFile JsonFile::from_text(const std::string& origin, const std::string& text) {
  std::stringbuf buffer(text);
  JsonFile file;
  file.root_ = parse_json(origin, buffer, {});
  return file;
}

}  // namespace collectives::detail
