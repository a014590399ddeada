#include "models/files/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"

namespace collectives::detail {
namespace {

using Definitions = std::vector<TokenDefinition>;

/// The generic class loads tokenizer.json. The others build a tokenizer from its vocabulary and their
/// settings.
enum class TokenizerClass { generic, gpt2, qwen2, llama };

constexpr auto standard_token_names = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

TokenizerClass choose_class(const JsonField& model, const JsonField& config, bool byte_fallback) {
  const std::string type = model["model_type"] ? model["model_type"].text() : "";
  // A Qwen2 model gets its own class, whichever the files name, and a Mistral model the generic one.
  if (type == "qwen2") return TokenizerClass::qwen2;
  config["auto_map"].require_off();
  const JsonField field = (config["tokenizer_class"] ? config : model)["tokenizer_class"];
  if (!field) return type == "qwen3" ? TokenizerClass::qwen2 : TokenizerClass::generic;
  const std::string& name = field.choice(
      {"TokenizersBackend", "PreTrainedTokenizer", "PreTrainedTokenizerFast", "LlamaTokenizer",
       "LlamaTokenizerFast", "GPT2Tokenizer", "GPT2TokenizerFast", "Qwen2Tokenizer", "Qwen2TokenizerFast"});
  if (type == "mistral") return TokenizerClass::generic;
  if (name.starts_with("Llama") && byte_fallback) return TokenizerClass::llama;
  if (name.starts_with("GPT2")) return TokenizerClass::gpt2;
  return name.starts_with("Qwen2") ? TokenizerClass::qwen2 : TokenizerClass::generic;
}

TokenDefinition special_token(std::string content) {
  return {.content = std::move(content), .special = true, .is_bare_text = true};
}

bool has_content(const Definitions& tokens, const std::string& content) {
  return std::ranges::find(tokens, content, &TokenDefinition::content) != tokens.end();
}

/// What the class puts in place of a standard token that no file mentions.
std::optional<std::string> default_token(TokenizerClass kind, std::string_view name,
                                         const JsonField& tokenizer) {
  if (kind == TokenizerClass::generic) {
    if (name != "pad_token" || !tokenizer["padding"]) return std::nullopt;
    return tokenizer["padding"]["pad_token"].text();
  }
  if (kind == TokenizerClass::llama) {
    if (name == "bos_token") return "<s>";
    if (name == "eos_token") return "</s>";
    return name == "unk_token" ? std::optional<std::string>("<unk>") : std::nullopt;
  }
  const std::string_view third = kind == TokenizerClass::gpt2 ? "bos_token" : "pad_token";
  if (name != "unk_token" && name != "eos_token" && name != third) return std::nullopt;
  return "<|endoftext|>";
}

/// The special tokens that the settings mention, each list in the order in which transformers adds them.
struct SpecialTokenSettings {
  /// `older` is special_tokens_map.json, which overrides `config`.
  SpecialTokenSettings(TokenizerClass kind, const JsonField& tokenizer, const JsonField& config,
                       const JsonField& older);

  Definitions standard;  ///< Such as eos_token.
  Definitions custom;    ///< Such as image_token.
  Definitions extra;     ///< Those without a name.
  /// The special tokens that transformers has resolved when it reads added_tokens.json, which says nothing of
  /// being special.
  Definitions early;
};

SpecialTokenSettings::SpecialTokenSettings(TokenizerClass kind, const JsonField& tokenizer,
                                           const JsonField& config, const JsonField& older) {
  const auto read = [](const JsonField& field, bool always_special) {
    if (field.is(JsonKind::object)) return read_token_definition(field, always_special);
    return special_token(field.text());
  };
  const auto add_named = [&](std::string_view name, Definitions& list) {
    const bool is_older = !older[name].missing();
    if (const JsonField field = (is_older ? older : config)[name]) list.push_back(read(field, is_older));
  };
  for (const std::string_view name : standard_token_names) {
    add_named(name, standard);
    if (older[name] || config[name].is(JsonKind::text)) add_named(name, early);
    if (!older[name].missing() || !config[name].missing()) continue;
    if (const auto content = default_token(kind, name, tokenizer))
      standard.push_back(special_token(*content));
  }

  const auto is_custom = [](const JsonField& field, JsonKind form) {
    return field.is(form) && field.key().ends_with("_token") &&
           std::ranges::count(standard_token_names, field.key()) == 0;
  };
  for (const JsonField& field : config.members()) {
    // A null keeps the name's place for what the older file gives.
    if (is_custom(field, JsonKind::object) || is_custom(field, JsonKind::null))
      add_named(field.key(), custom);
  }
  for (const JsonField& field : older.members()) {
    if (config[field.key()].is(JsonKind::object) || config[field.key()].is(JsonKind::null)) continue;
    if (!is_custom(field, JsonKind::object) && !is_custom(field, JsonKind::text)) continue;
    // Here a string in the config wins over the older file.
    custom.push_back(read(config[field.key()].is(JsonKind::text) ? config[field.key()] : field, true));
  }
  for (const JsonField& field : config.members()) {
    if (is_custom(field, JsonKind::text)) custom.push_back(read(field, false));
  }

  // additional_special_tokens is the older name of extra_special_tokens, which may also give names.
  constexpr std::string_view old_key = "additional_special_tokens";
  constexpr std::string_view new_key = "extra_special_tokens";
  const bool is_renamed = config[new_key].is_off() && !config[old_key].missing();
  bool has_list = false;
  for (const JsonField& list : {config[is_renamed ? old_key : new_key], older[new_key]}) {
    if (list.is(JsonKind::object)) {
      const JsonField winner = older[new_key].is(JsonKind::object) ? older[new_key] : list;
      for (const JsonField& field : list.members()) {
        custom.push_back(read(winner[field.key()] ? winner[field.key()] : field, false));
      }
    } else if (list && !older[new_key].is(JsonKind::object)) {
      has_list = true;
      for (const JsonField& field : list.items()) extra.push_back(read(field, false));
    }
  }
  early.insert(early.end(), extra.begin(), extra.end());
  const JsonField fallback = (older[old_key].missing() && !is_renamed ? config : older)[old_key];
  if (has_list || !fallback) return;
  for (const JsonField& field : fallback.items()) extra.push_back(read(field, false));
}

/// The tokens that the files give ids. The ids only set the order, since transformers numbers them anew.
Definitions listed_tokens(const std::filesystem::path& folder, const JsonField& tokenizer,
                          const JsonField& config, SpecialTokenSettings& special) {
  std::map<std::int64_t, TokenDefinition> by_id;
  if (const JsonField decoder = config["added_tokens_decoder"]) {
    for (const JsonField& field : decoder.members()) {
      const auto id = parse_integer(field.key());
      if (!id) field.reject("its key must be a token's id");
      by_id[*id] = read_token_definition(field);
    }
  } else {
    const JsonFile older = JsonFile::or_empty(folder / added_tokens_name);
    for (const JsonField& field : older.root().members()) {
      const std::string content(field.key());
      const bool is_special = has_content(special.early, content);
      const TokenDefinition token{.content = content, .normalized = !is_special, .special = is_special};
      by_id[field.integer(0, INT32_MAX)] = token;
      // A standard token takes these flags, even if tokenizer.json gives the id to another token.
      std::ranges::replace_if(
          special.standard, [&](const auto& named) { return named.content == content; }, token);
    }
    if (const JsonField own = tokenizer["added_tokens"]) {
      for (const JsonField& field : own.items())
        by_id[field["id"].integer(0, INT32_MAX)] = read_token_definition(field);
    }
  }
  Definitions tokens;
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));
  return tokens;
}

/// Tokens in the order in which they were first added.
class AddedVocabulary {
 public:
  /// A token that is added again takes the new flags, but stays special.
  void add(const TokenDefinition& token) {
    if (token.content.empty()) return;
    const auto [place, is_new] = places_.try_emplace(token.content, tokens_.size());
    if (is_new) tokens_.emplace_back();
    TokenDefinition& kept = tokens_[place->second];
    const bool special = kept.special || token.special;
    kept = token;
    kept.special = special;
  }
  bool contains(const std::string& content) const { return places_.contains(content); }
  const Definitions& tokens() const noexcept { return tokens_; }

 private:
  Definitions tokens_;
  std::map<std::string, std::size_t> places_;
};

Definitions combine_tokens(TokenizerClass kind, const JsonField& tokenizer, const Definitions& listed,
                           const SpecialTokenSettings& special) {
  AddedVocabulary vocabulary;
  if (const JsonField own = tokenizer["added_tokens"]; own && kind == TokenizerClass::generic) {
    for (const JsonField& field : own.items()) vocabulary.add(read_token_definition(field));
  }
  Definitions mentioned;
  for (const Definitions* list : {&special.standard, &special.custom, &special.extra}) {
    mentioned.insert(mentioned.end(), list->begin(), list->end());
  }
  Definitions added = listed;
  for (const TokenDefinition& token : mentioned) {
    const bool is_known = vocabulary.contains(token.content) || has_content(listed, token.content);
    if (!is_known && std::ranges::count(added, token) == 0) added.push_back(token);
  }
  for (TokenDefinition& token : added) {
    token.special |=
        has_content(special.standard, token.content) || has_content(special.custom, token.content);
    vocabulary.add(token);
  }
  if (kind == TokenizerClass::qwen2) {
    for (const TokenDefinition& token : mentioned) vocabulary.add(special_token(token.content));
  }
  return vocabulary.tokens();
}

}  // namespace

TokenDefinition read_token_definition(const JsonField& field, bool always_special) {
  field.allow_only({"__type", "id", "content", "single_word", "lstrip", "rstrip", "normalized", "special"});
  const bool special = always_special || field["special"].boolean_or(false);
  return {.content = field["content"].text(),
          .single_word = field["single_word"].boolean_or(false),
          .strip_left = field["lstrip"].boolean_or(false),
          .strip_right = field["rstrip"].boolean_or(false),
          .normalized = field["normalized"].boolean_or(!special),
          .special = special};
}

// transformers passes over add_bos_token and add_eos_token wherever there is a tokenizer.json.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder, const JsonField& tokenizer) {
  const JsonFile file = JsonFile::or_empty(folder / tokenizer_config_name);
  const JsonField config = file.root();
  const JsonField byte_fallback = tokenizer["model"]["byte_fallback"];
  const TokenizerClass kind =
      choose_class(JsonFile::or_empty(folder / "config.json").root(), config, !byte_fallback.is_off());
  const bool is_byte_level_class = kind == TokenizerClass::gpt2 || kind == TokenizerClass::qwen2;
  if (is_byte_level_class && !byte_fallback.is_off()) {
    byte_fallback.reject("the model's tokenizer class is GPT-2's or Qwen2's, which have no byte fallback");
  }
  config["fast_tokenizer_files"].require_off();
  config["init_inputs"].require_off();
  if (!config["clean_up_tokenization_spaces"].is_off()) {
    config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"].require_off();
  }

  // A config that lists the added tokens replaces the two older files.
  const JsonFile older =
      config["added_tokens_decoder"] ? JsonFile() : JsonFile::or_empty(folder / special_tokens_map_name);
  SpecialTokenSettings special(kind, tokenizer, config, older.root());
  const Definitions listed = listed_tokens(folder, tokenizer, config, special);
  TokenizerConfig result{.added_tokens = combine_tokens(kind, tokenizer, listed, special),
                         .prefix_space = std::nullopt,
                         .llama_prepend = std::nullopt,
                         .splits_special_tokens = config["split_special_tokens"].boolean_or(false)};
  if (kind == TokenizerClass::llama) {
    using enum Metaspace::Prepend;
    const Metaspace::Prepend wanted = config["legacy"].boolean_or(false) ? always : first;
    result.llama_prepend = config["add_prefix_space"].boolean_or(true) ? wanted : never;
  } else if (is_byte_level_class) {
    const PrefixSpace wanted = kind == TokenizerClass::gpt2 ? PrefixSpace::each_text : PrefixSpace::each_part;
    result.prefix_space = config["add_prefix_space"].boolean_or(false) ? wanted : PrefixSpace::none;
  }
  return result;
}

}  // namespace collectives::detail
