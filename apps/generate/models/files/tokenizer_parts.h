// What a Tokenizer is made of, for the two files that build one.
#pragma once

#include <map>
#include <optional>

#include "models/files/added_tokens.h"
#include "models/files/bpe.h"
#include "models/files/gguf.h"
#include "models/files/normalizer.h"
#include "models/files/sentencepiece.h"
#include "models/files/tokenizer.h"
#include "models/files/tokenizer_config.h"

namespace collectives::detail {

/// What ByteLevel splits by, which is GPT-2's pattern.
inline constexpr std::string_view byte_level_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

struct Tokenizer::Parts {
  struct Decoding {
    DecodedToken token;
    bool special = false;
  };

  explicit Parts(const std::filesystem::path& folder);
  explicit Parts(const GgufFile& file);
  void read_byte_level_steps(const JsonField& root);
  void read_byte_fallback_steps(const JsonField& root);
  void apply_config(const TokenizerConfig& config);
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
  Normalizer normalizer;
  AddedTokenFinder normalized_tokens;
  std::vector<Pattern> splits;
  PrefixSpace prefix_space = PrefixSpace::none;
  std::optional<Pattern> byte_level_split;
  std::optional<Metaspace> metaspace;
  Bpe bpe;
  std::vector<std::int32_t> before, after;

  /// Unset for byte-level BPE.
  std::optional<ByteFallbackDecoder> fallback;
  /// The tokens that do not decode to what `bpe` holds.
  std::map<std::int32_t, Decoding> decodings;
  std::size_t size = 0;
};

}  // namespace collectives::detail
