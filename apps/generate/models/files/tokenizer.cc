#include "models/files/tokenizer.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/errors.h"
#include "models/files/tokenizer_parts.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

constexpr std::size_t most_splits = 32;  // each is a level of recursion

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
  for (const JsonField& step : steps_of(root["normalizer"], "normalizers")) normalizer.add_step(step);
  if (root["model"]["byte_fallback"].boolean_or(false)) {
    read_byte_fallback_steps(root);
  } else {
    read_byte_level_steps(root);
  }

  if (bad_element) std::rethrow_exception(bad_element);
  bpe.finish(root["model"]);
  size = bpe.size();
  if (root["added_tokens"]) check_added_ids(root["added_tokens"]);
  read_post_processor(root["post_processor"]);

  apply_config(read_tokenizer_config(folder, root));
}

void Tokenizer::Parts::apply_config(const TokenizerConfig& config) {
  prefix_space = config.prefix_space.value_or(prefix_space);
  if (config.llama_prepend) {
    normalizer = {};
    metaspace = Metaspace{.prepend = *config.llama_prepend};
    fallback = ByteFallbackDecoder{.strips_first_space = config.llama_prepend != Metaspace::Prepend::never};
  }
  for (std::int32_t id = 0; fallback && std::cmp_less(id, bpe.size()); ++id) {
    DecodedToken token = fallback->decode(bpe.bytes_of(id));
    if (token.bytes != bpe.bytes_of(id)) decodings[id].token = std::move(token);
  }
  add_tokens(config);
}

void Tokenizer::Parts::read_byte_fallback_steps(const JsonField& root) {
  fallback = ByteFallbackDecoder::read(root["decoder"], steps_of(root["decoder"], "decoders"));
  for (const JsonField& step : steps_of(root["pre_tokenizer"], "pretokenizers")) {
    if (metaspace || step["type"].text() != "Metaspace") {
      step["type"].reject("with model.byte_fallback only one Metaspace is supported");
    }
    metaspace = Metaspace::read(step);
  }
}

void Tokenizer::Parts::read_byte_level_steps(const JsonField& root) {
  const JsonField field = root["pre_tokenizer"];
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
  if (!byte_level) field.reject("it must end with ByteLevel, unless model.byte_fallback is true");
  root["decoder"]["type"].choice({"ByteLevel"});
  check_byte_level_fields(root["decoder"]);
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
    group.push_back({.text = token.normalized ? normalizer.apply(token.content) : token.content,
                     .id = number_token(token.content, next_id),
                     .single_word = token.single_word,
                     .strip_left = token.strip_left,
                     .strip_right = token.strip_right,
                     .stays_text = token.special && config.splits_special_tokens});
    Decoding& decoding = decodings[group.back().id] = {.token = {}, .special = token.special};
    if (fallback) {
      decoding.token = fallback->decode(group.back().text);
    } else {
      append_spelled_bytes(group.back().text, decoding.token.bytes);
    }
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

Tokenizer::Tokenizer(const std::filesystem::path& model)
    : parts_(is_gguf(model) ? std::make_unique<Parts>(GgufFile(open_input_file(model)))
                            : std::make_unique<Parts>(model)) {}
Tokenizer::Tokenizer(const GgufFile& file) : parts_(std::make_unique<Parts>(file)) {}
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
  const std::size_t tokens_before = tokens.size();
  const TextVisitor encode_word = [&](std::string_view word) { parts.encode_from(0, word, tokens); };
  const TextVisitor encode_plain = [&](std::string_view plain) {
    if (!parts.metaspace) return encode_word(plain);
    parts.metaspace->split(plain, tokens.size() == tokens_before, encode_word);
  };
  parts.raw_tokens.split(text, tokens, [&](std::string_view raw) {
    parts.normalized_tokens.split(parts.normalizer.apply(raw), tokens, encode_plain);
  });
  if (around == SpecialTokens::keep) tokens.insert(tokens.end(), parts.after.begin(), parts.after.end());
  return tokens;
}

std::string_view Tokenizer::bytes_of(std::int32_t token, SpecialTokens special) const noexcept {
  const auto found = parts_->decodings.find(token);
  if (found == parts_->decodings.end()) return parts_->bpe.bytes_of(token);
  if (found->second.special && special == SpecialTokens::skip) return {};
  return found->second.token.bytes;
}

std::string Tokenizer::decode(std::span<const std::int32_t> tokens, SpecialTokens special,
                              TextPlace place) const {
  TextStream stream(*this, special, place);
  std::string text;
  for (const std::int32_t token : tokens) stream.push(token, text);
  stream.finish(text);
  return text;
}

TextStream::TextStream(const Tokenizer& tokenizer, SpecialTokens special, TextPlace place) noexcept
    : tokenizer_(&tokenizer), special_(special) {
  const std::optional<ByteFallbackDecoder>& fallback = tokenizer.parts_->fallback;
  strips_space_ = place == TextPlace::start && fallback && fallback->strips_first_space;
}

void TextStream::append(std::string_view whole, std::string& text) {
  if (std::exchange(strips_space_, false) && whole.starts_with(' ')) whole.remove_prefix(1);
  text += whole;
}

void TextStream::push(std::int32_t token, std::string& text) {
  const Tokenizer::Parts& parts = *tokenizer_->parts_;
  const std::string_view bytes = tokenizer_->bytes_of(token, special_);
  if (parts.fallback && !bytes.empty()) {
    const auto found = parts.decodings.find(token);
    if (found != parts.decodings.end() && found->second.token.is_fallback) {
      held_ += bytes;
    } else {
      finish(text);
      append(bytes, text);
    }
    return;
  }
  for (const char byte : bytes) {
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
  if (held_.empty()) return;
  if (find_invalid_utf8(held_) == std::string_view::npos) {
    append(held_, text);
  } else {
    const std::size_t count = tokenizer_->parts_->fallback ? held_.size() : 1;
    for (std::size_t at = 0; at < count; ++at) append(replacement_character, text);
  }
  held_.clear();
}

}  // namespace collectives::detail
