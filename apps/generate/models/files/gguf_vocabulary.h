// The tokens of a GGUF file, as its settings, tokenizer and chat template all need them.
#pragma once

#include <functional>
#include <optional>

#include "models/files/generation_config.h"
#include "models/files/gguf.h"

namespace collectives::detail {

inline constexpr std::string_view gguf_tokens_key = "tokenizer.ggml.tokens";

/// With the numbers that a file has for them.
enum class TokenKind : std::uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

/// From 1 to largest_token + 1.
std::size_t gguf_vocabulary_size(const GgufFile& file);
/// Refuses an array that has not one element for each token.
void require_one_per_token(const GgufFile& file, std::string_view key);

/// Visits the tokens in order, without keeping them. Each text is UTF-8, and an empty one counts as unused.
void visit_gguf_tokens(const GgufFile& file,
                       const std::function<void(std::int32_t id, const std::string& text, TokenKind)>& visit);

/// The token that a key such as tokenizer.ggml.bos_token_id names.
std::optional<std::int32_t> read_gguf_token_id(const GgufFile& file, std::string_view key);
Tokens read_gguf_end_tokens(const GgufFile& file);

}  // namespace collectives::detail
