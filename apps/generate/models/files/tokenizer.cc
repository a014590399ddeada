#include "models/files/tokenizer.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "base/errors.h"
#include "models/files/added_tokens.h"
#include "models/files/bpe.h"
#include "models/files/tokenizer_config.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

constexpr std::size_t most_splits = 32;  // each is a level of recursion

/// What ByteLevel splits by, which is GPT-2's pattern.
constexpr std::string_view byte_level_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Appends a step of the pipeline, or the steps of a Sequence, which lists them under `list_key`.
void flatten_steps(const JsonField& step, std::string_view list_key, std::vector<JsonField>& steps) {
  if (!step) return;
  if (step["type"].text() != "Sequence") return steps.push_back(step);
  step.allow_only({"type", list_key});
  for (const JsonField& inner : step[list_key].items()) flatten_steps(inner, list_key, steps);
}

std::vector<JsonField> steps_of(const JsonField& field, std::string_view list_key) {
  std::vector<JsonField> steps;
  flatten_steps(field, list_key, steps);
  return steps;
}

void check_byte_level_fields(const JsonField& step) {
  step.allow_only({"type", "add_prefix_space", "trim_offsets", "use_regex"});
}

}  // namespace

struct Tokenizer::Parts {
  struct AddedBytes {
    std::string bytes;
    bool special = false;
  };

  explicit Parts(const std::filesystem::path& folder);
  void read_normalizer(const JsonField& field);
  void read_pre_tokenizer(const JsonField& field);
  void check_added_ids(const JsonField& field);
  void add_tokens(const TokenizerConfig& config);
  void read_post_processor(const JsonField& field);
  void read_template(const JsonField& step);

  /// The id that `tokenizers` gives an added token, whatever a file says. `next_id` starts at bpe.count().
  std::int32_t number_token(const std::string& content, std::int32_t& next_id) const;

  /// Applies the splits from `first` on, and then ByteLevel and the merges.
  void encode_from(std::size_t first, std::string_view text, std::vector<std::int32_t>& tokens) const;

  // In the order in which a text meets them.
  AddedTokenFinder raw_tokens;
  bool nfc = false;
  AddedTokenFinder normalized_tokens;
  std::vector<Pattern> splits;
  PrefixSpace prefix_space = PrefixSpace::none;
  std::optional<Pattern> byte_level_split;
  Bpe bpe;
  std::vector<std::int32_t> before, after;

  std::map<std::int32_t, AddedBytes> added;
  std::size_t size = 0;
};

Tokenizer::Parts::Parts(const std::filesystem::path& folder) {
  // Another kind of tokenizer has another kind of vocabulary, and its kind is the better complaint.
  std::exception_ptr bad_element;
  const auto feeding = [&](void (Bpe::*add)(const JsonField&)) {
    return [&, add](JsonField element) {
      try {
        if (!bad_element) (bpe.*add)(element);
      } catch (const Error&) {
        bad_element = std::current_exception();
      }
    };
  };
  const JsonFile file(folder / "tokenizer.json", {{{"model", "vocab"}, feeding(&Bpe::add_token)},
                                                  {{"model", "merges"}, feeding(&Bpe::add_merge)}});
  const JsonField root = file.root();
  // "truncation" and "padding" are left over from an earlier call: transformers turns both off for each new
  // one.
  root.allow_only({"version", "truncation", "padding", "added_tokens", "normalizer", "pre_tokenizer",
                   "post_processor", "decoder", "model"});
  if (root["version"]) root["version"].choice({"1.0"});
  if (root["model"]["type"]) root["model"]["type"].choice({"BPE"});
  read_normalizer(root["normalizer"]);
  read_pre_tokenizer(root["pre_tokenizer"]);
  root["decoder"]["type"].choice({"ByteLevel"});
  check_byte_level_fields(root["decoder"]);

  if (bad_element) std::rethrow_exception(bad_element);
  bpe.finish(root["model"]);
  size = bpe.size();
  if (root["added_tokens"]) check_added_ids(root["added_tokens"]);
  read_post_processor(root["post_processor"]);

  const TokenizerConfig config = read_tokenizer_config(folder, root);
  prefix_space = config.prefix_space.value_or(prefix_space);
  add_tokens(config);
}

void Tokenizer::Parts::read_normalizer(const JsonField& field) {
  for (const JsonField& step : steps_of(field, "normalizers")) {
    step["type"].choice({"NFC", "Sequence"});
    step.allow_only({"type"});
    nfc = true;
  }
}

void Tokenizer::Parts::read_pre_tokenizer(const JsonField& field) {
  bool byte_level = false;
  for (const JsonField& step : steps_of(field, "pretokenizers")) {
    const std::string& type = step["type"].choice({"ByteLevel", "Digits", "Split", "Sequence"});
    if (byte_level) step["type"].reject("nothing may follow ByteLevel");
    if (splits.size() == most_splits) field.reject("it may have at most {} steps", most_splits);
    if (type == "ByteLevel") {
      check_byte_level_fields(step);
      byte_level = true;
      if (step["add_prefix_space"].boolean()) prefix_space = PrefixSpace::each_part;
      if (step["use_regex"].boolean_or(true)) byte_level_split.emplace(byte_level_pattern);
    } else if (type == "Digits") {
      step.allow_only({"type", "individual_digits"});
      splits.emplace_back(step["individual_digits"].boolean() ? R"(\p{N})" : R"(\p{N}+)");
    } else {
      step.allow_only({"type", "pattern", "behavior", "invert"});
      step["behavior"].choice({"Isolated"});
      step["invert"].require_off();
      step["pattern"].allow_only({"Regex"});
      splits.emplace_back(step["pattern"]["Regex"]);
    }
  }
  if (!byte_level) field.reject("it must end with ByteLevel: only byte-level BPE is supported");
}

std::int32_t Tokenizer::Parts::number_token(const std::string& content, std::int32_t& next_id) const {
  const std::int32_t known = bpe.find_spelled(content);
  const std::int32_t id = known != no_token ? known : next_id;
  next_id = std::max(next_id, id + 1);
  return id;
}

void Tokenizer::Parts::check_added_ids(const JsonField& field) {
  std::set<std::string_view> seen;
  auto next_id = static_cast<std::int32_t>(bpe.count());
  for (const JsonField& entry : field.items()) {
    const std::string& content = entry["content"].text();
    if (content.empty() || !seen.insert(content).second)
      entry["content"].reject("it must be new and not empty");
    const std::int32_t id = number_token(content, next_id);
    if (entry["id"].integer(0, largest_token) != id) {
      entry["id"].reject("model.vocab and the tokens before it make it {}", id);
    }
    size = std::max<std::size_t>(size, id + 1);
  }
}

void Tokenizer::Parts::add_tokens(const TokenizerConfig& config) {
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  auto next_id = static_cast<std::int32_t>(bpe.count());
  for (const TokenDefinition& token : config.added_tokens) {
    std::vector<AddedToken>& group = token.normalized ? normalized : raw;
    group.push_back({.text = token.normalized && nfc ? to_nfc(token.content) : token.content,
                     .id = number_token(token.content, next_id),
                     .single_word = token.single_word,
                     .strip_left = token.strip_left,
                     .strip_right = token.strip_right,
                     .stays_text = token.special && config.splits_special_tokens});
    AddedBytes decoded{.bytes = {}, .special = token.special};
    append_spelled_bytes(group.back().text, decoded.bytes);
    added[group.back().id] = std::move(decoded);
  }
  raw_tokens = AddedTokenFinder(std::move(raw));
  normalized_tokens = AddedTokenFinder(std::move(normalized));
}

void Tokenizer::Parts::read_post_processor(const JsonField& field) {
  bool has_template = false;
  for (const JsonField& step : steps_of(field, "processors")) {
    if (step["type"].choice({"ByteLevel", "TemplateProcessing", "Sequence"}) == "ByteLevel") {
      check_byte_level_fields(step);  // here it only adjusts offsets into the text
      continue;
    }
    if (std::exchange(has_template, true)) step["type"].reject("only one template is supported");
    read_template(step);
  }
}

void Tokenizer::Parts::read_template(const JsonField& step) {
  step.allow_only({"type", "single", "pair", "special_tokens"});
  std::size_t texts = 0;
  for (const JsonField& piece : step["single"].items()) {
    if (const JsonField text = piece["Sequence"]) {
      text["id"].choice({"A"});
      ++texts;
      continue;
    }
    const JsonField ids = step["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"];
    for (const JsonField& id : ids.items()) {
      const auto token = static_cast<std::int32_t>(id.integer(0, static_cast<std::int64_t>(size) - 1));
      (texts == 0 ? before : after).push_back(token);
    }
    if (before.size() + after.size() > 1024) step["single"].reject("it adds over 1024 tokens");
  }
  if (texts != 1) step["single"].reject("it must hold the text once");
}

void Tokenizer::Parts::encode_from(std::size_t first, std::string_view text,
                                   std::vector<std::int32_t>& tokens) const {
  const bool wants_space = (prefix_space == PrefixSpace::each_text && first == 0) ||
                           (prefix_space == PrefixSpace::each_part && first == splits.size());
  if (wants_space && !text.starts_with(' ')) return encode_from(first, std::string(" ").append(text), tokens);
  if (first < splits.size()) {
    return splits[first].split(text, [&](std::string_view part) { encode_from(first + 1, part, tokens); });
  }
  if (!byte_level_split) return bpe.encode(text, tokens);
  byte_level_split->split(text, [&](std::string_view word) { bpe.encode(word, tokens); });
}

Tokenizer::Tokenizer(const std::filesystem::path& folder) : parts_(std::make_unique<Parts>(folder)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::size_t Tokenizer::size() const noexcept { return parts_->size; }

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, SpecialTokens around) const {
  if (const std::size_t bad = find_invalid_utf8(text); bad != std::string_view::npos) {
    throw_invalid("the text is not valid UTF-8: byte {} is 0x{:02X}", bad,
                  static_cast<unsigned char>(text[bad]));
  }
  const Parts& parts = *parts_;
  std::vector<std::int32_t> tokens;
  if (around == SpecialTokens::keep) tokens = parts.before;
  const TextVisitor encode_plain = [&](std::string_view plain) { parts.encode_from(0, plain, tokens); };
  parts.raw_tokens.split(text, tokens, [&](std::string_view raw) {
    parts.normalized_tokens.split(parts.nfc ? std::string_view(to_nfc(raw)) : raw, tokens, encode_plain);
  });
  if (around == SpecialTokens::keep) tokens.insert(tokens.end(), parts.after.begin(), parts.after.end());
  return tokens;
}

std::string_view Tokenizer::bytes_of(std::int32_t token, SpecialTokens special) const noexcept {
  const auto found = parts_->added.find(token);
  if (found == parts_->added.end()) return parts_->bpe.bytes_of(token);
  if (found->second.special && special == SpecialTokens::skip) return {};
  return found->second.bytes;
}

std::string Tokenizer::decode(std::span<const std::int32_t> tokens, SpecialTokens special) const {
  std::string bytes;
  for (const std::int32_t token : tokens) bytes += bytes_of(token, special);
  return repair_utf8(bytes);
}

void TextStream::push(std::int32_t token, std::string& text) {
  for (const char byte : tokenizer_->bytes_of(token, special_)) {
    held_ += byte;
    while (!held_.empty()) {
      const Utf8Start start = first_character(held_);
      if (start.state == Utf8Start::State::cut_short) break;
      text += start.state == Utf8Start::State::whole ? std::string_view(held_) : replacement_character;
      held_.erase(0, start.bytes);
    }
  }
}

void TextStream::finish(std::string& text) {
  if (!held_.empty()) text += replacement_character;
  held_.clear();
}

}  // namespace collectives::detail
