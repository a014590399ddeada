// Builds a Tokenizer from GGUF's metadata, where the steps around the vocabulary are only named.
#include <algorithm>

#include "models/files/gguf_vocabulary.h"
#include "models/files/tokenizer_parts.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// SentencePiece's pieces have 16 characters unless it is told otherwise. Finding a piece's merges takes the
/// square of its length.
constexpr std::size_t longest_piece_bytes = 256;

/// What a value of tokenizer.ggml.pre stands for, after the tokenizer.json of the models that have it.
struct PreTokenizer {
  std::vector<std::string> patterns;
  bool applies_nfc = false;
  bool ignores_merges = false;
  bool adds_begin_token = false;
};

std::string llama3_pattern(std::string_view digits) {
  return fmt::format("{}{}{}", R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})", digits,
                     R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

std::string tekken_pattern() {
  return fmt::format("{0}{1}*{2}+|{0}{1}+{2}*|{3}", R"([^\r\n\p{L}\p{N}]?)",
                     R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
                     R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

PreTokenizer read_pre_tokenizer(const JsonField& field) {
  const std::string& name = field.choice({"llama-bpe", "llama3", "llama-v3", "smaug-bpe", "qwen2",
                                          "deepseek-r1-qwen", "smollm", "tekken", "gpt-2"});
  if (name == "gpt-2") return {.patterns = {std::string(byte_level_pattern)}};
  if (name == "smollm") return {.patterns = {R"(\p{N})", std::string(byte_level_pattern)}};
  if (name == "qwen2" || name == "deepseek-r1-qwen")
    return {.patterns = {llama3_pattern("")}, .applies_nfc = true};
  if (name == "smaug-bpe") return {.patterns = {llama3_pattern("{1,3}")}};
  return {.patterns = {name == "tekken" ? tekken_pattern() : llama3_pattern("{1,3}")},
          .ignores_merges = true,
          .adds_begin_token = true};
}

/// For each token, its score if merges can make it or use it.
std::vector<std::optional<float>> read_scores(const GgufFile& file, const std::vector<bool>& is_piece) {
  constexpr std::string_view key = "tokenizer.ggml.scores";
  require_one_per_token(file, key);
  std::vector<std::optional<float>> scores;
  file.visit(key, [&](const JsonField& score) {
    scores.push_back(is_piece[scores.size()] ? std::optional(static_cast<float>(score.number()))
                                             : std::nullopt);
  });
  return scores;
}

void add_if_asked(const GgufFile& file, std::string_view switch_key, bool otherwise, std::string_view id_key,
                  std::vector<std::int32_t>& tokens) {
  if (!file[switch_key].boolean_or(otherwise)) return;
  const std::optional<std::int32_t> id = read_gguf_token_id(file, id_key);
  if (!id) file[id_key].reject("the tokenizer adds that token to every text");
  tokens.push_back(*id);
}

}  // namespace

Tokenizer::Parts::Parts(const GgufFile& file) : size(gguf_vocabulary_size(file)) {
  const bool is_sentencepiece = file["tokenizer.ggml.model"].choice({"gpt2", "llama"}) == "llama";
  const PreTokenizer pre = is_sentencepiece ? PreTokenizer{.patterns = {}, .adds_begin_token = true}
                                            : read_pre_tokenizer(file["tokenizer.ggml.pre"]);
  file["tokenizer.ggml.remove_extra_whitespaces"].require_off();

  TokenizerConfig config;
  std::vector<bool> is_piece;
  visit_gguf_tokens(file, [&](std::int32_t id, const std::string& text, TokenKind kind) {
    is_piece.push_back(kind == TokenKind::normal);
    if (kind == TokenKind::unused) return;
    if (is_sentencepiece && kind == TokenKind::normal && text.size() > longest_piece_bytes) {
      file[gguf_tokens_key].reject("token {} has over {} bytes", id, longest_piece_bytes);
    }
    bpe.add_token(id, text);
    if (kind == TokenKind::normal || kind == TokenKind::byte) return;
    config.added_tokens.push_back({.content = text, .special = kind != TokenKind::user_defined});
  });
  bpe.index_tokens({.byte_fallback = is_sentencepiece, .ignore_merges = pre.ignores_merges},
                   file[gguf_tokens_key]);

  const JsonField prefix = file["tokenizer.ggml.add_space_prefix"];
  if (is_sentencepiece) {
    bpe.merge_by_scores(read_scores(file, is_piece));
    fallback = ByteFallbackDecoder{.strips_first_space = prefix.boolean_or(true)};
    if (fallback->strips_first_space) normalizer.add_prepend(" ");
    normalizer.add_replacement(Metaspace().space);
  } else {
    prefix.require_off();
    constexpr std::string_view merges_key = "tokenizer.ggml.merges";
    file.visit(merges_key, [&](const JsonField& merge) {
      if (find_invalid_utf8(merge.text()) != std::string_view::npos) merge.reject("it must be UTF-8");
      bpe.add_merge(merge);
    });
    bpe.index_merges(file[merges_key], gguf_tokens_key);
    if (pre.applies_nfc) normalizer.add_nfc();
    for (const std::string& pattern : pre.patterns) splits.emplace_back(pattern);
  }

  add_if_asked(file, "tokenizer.ggml.add_bos_token", pre.adds_begin_token, "tokenizer.ggml.bos_token_id",
               before);
  add_if_asked(file, "tokenizer.ggml.add_eos_token", false, "tokenizer.ggml.eos_token_id", after);
  apply_config(config);
}

}  // namespace collectives::detail
