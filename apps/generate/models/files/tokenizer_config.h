// What transformers' AutoTokenizer changes about tokenizer.json, going by the files beside it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/files/json_file.h"
#include "models/files/sentencepiece.h"

namespace collectives::detail {

inline constexpr const char* tokenizer_config_name = "tokenizer_config.json";
inline constexpr const char* special_tokens_map_name = "special_tokens_map.json";
inline constexpr const char* added_tokens_name = "added_tokens.json";

/// An added token that has no id yet.
struct TokenDefinition {
  std::string content;
  bool single_word = false;
  bool strip_left = false;
  bool strip_right = false;
  bool normalized = false;
  bool special = false;
  bool is_bare_text = false;  ///< To transformers a string never equals an object, whatever its flags.

  bool operator==(const TokenDefinition&) const = default;
};

/// Reads an object with "content" and any of the flags.
TokenDefinition read_token_definition(const JsonField& field, bool always_special = false);

/// Where a space is added, unless there is one.
enum class PrefixSpace {
  none,
  each_text,  ///< Before the text between two added tokens.
  each_part,  ///< Before each part that the pre-tokenizer's splits make of that text.
};

struct TokenizerConfig {
  /// All of them, those of tokenizer.json included, in the order in which they are numbered.
  std::vector<TokenDefinition> added_tokens;
  /// Unset if tokenizer.json decides.
  std::optional<PrefixSpace> prefix_space;
  /// Set if the class replaces the normalizer, the pre-tokenizer and the decoder of a byte-fallback file.
  std::optional<Metaspace::Prepend> llama_prepend;
  /// Whether a special token that is written in a text is encoded as plain text.
  bool splits_special_tokens = false;
};

/// `tokenizer` is the content of tokenizer.json. Every other file is optional. Throws invalid_argument naming
/// the file and the field.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder, const JsonField& tokenizer);

}  // namespace collectives::detail
