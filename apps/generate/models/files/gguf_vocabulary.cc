#include "models/files/gguf_vocabulary.h"

#include <algorithm>
#include <array>

#include "models/files/bpe.h"
#include "models/files/unicode.h"

namespace collectives::detail {

std::size_t gguf_vocabulary_size(const GgufFile& file) {
  const std::size_t size = file.length_of(gguf_tokens_key);
  if (size == 0 || size - 1 > largest_token) {
    file[gguf_tokens_key].reject("it must have from 1 to {} tokens, not {}", largest_token + 1, size);
  }
  return size;
}

void require_one_per_token(const GgufFile& file, std::string_view key) {
  if (const std::size_t size = gguf_vocabulary_size(file); file.length_of(key) != size) {
    file[key].reject("it has {} elements for {} tokens", file.length_of(key), size);
  }
}

void visit_gguf_tokens(const GgufFile& file,
                       const std::function<void(std::int32_t, const std::string&, TokenKind)>& visit) {
  std::vector<TokenKind> kinds;
  if (constexpr std::string_view key = "tokenizer.ggml.token_type"; file[key]) {
    require_one_per_token(file, key);
    file.visit(key,
               [&](const JsonField& kind) { kinds.push_back(static_cast<TokenKind>(kind.integer(1, 6))); });
  }
  kinds.resize(gguf_vocabulary_size(file), TokenKind::normal);
  std::int32_t id = 0;
  file.visit(gguf_tokens_key, [&](const JsonField& token) {
    const std::string& text = token.text();
    if (text.size() >= most_gguf_text_bytes) token.reject("it is too long");
    if (find_invalid_utf8(text) != std::string_view::npos) token.reject("it must be UTF-8");
    visit(id, text, text.empty() ? TokenKind::unused : kinds[id]);
    ++id;
  });
}

std::optional<std::int32_t> read_gguf_token_id(const GgufFile& file, std::string_view key) {
  // Some converters write -1, with or without a sign, for a token that the model lacks.
  const JsonField field = file[key];
  if (!field || field.number() == -1 || field.number() == UINT32_MAX) return std::nullopt;
  return static_cast<std::int32_t>(
      field.integer(0, static_cast<std::int64_t>(gguf_vocabulary_size(file)) - 1));
}

Tokens read_gguf_end_tokens(const GgufFile& file) {
  Tokens ends;
  for (const char* key :
       {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"}) {
    if (const std::optional<std::int32_t> id = read_gguf_token_id(file, key)) ends.push_back(*id);
  }
  // The converter keeps only one of the end tokens of generation_config.json. These are the others in our
  // families, at which llama.cpp stops too.
  constexpr auto spellings = std::to_array<std::string_view>(
      {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"});
  visit_gguf_tokens(file, [&](std::int32_t id, const std::string& text, TokenKind kind) {
    if (kind == TokenKind::control && std::ranges::count(spellings, text) > 0) ends.push_back(id);
  });
  std::ranges::sort(ends);
  ends.erase(std::ranges::unique(ends).begin(), ends.end());
  return ends;
}

}  // namespace collectives::detail
