// A model's chat template, and the tokens that it may name.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace collectives::detail {

inline constexpr const char* chat_template_name = "chat_template.jinja";

struct ChatConfig {
  std::string source;
  /// The file, and the field if there is one.
  std::string origin;
  /// By name, such as "bos_token".
  std::map<std::string, std::string> special_tokens;
};

/// `model` is a folder or a GGUF file.
bool has_chat_template(const std::filesystem::path& model);

/// As in transformers, chat_template.jinja wins over tokenizer_config.json. Throws invalid_argument if there
/// is no template, or naming the file and the field.
ChatConfig read_chat_config(const std::filesystem::path& model);

}  // namespace collectives::detail
