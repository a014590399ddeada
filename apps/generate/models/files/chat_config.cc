#include "models/files/chat_config.h"

#include "base/errors.h"
#include "models/files/gguf_vocabulary.h"
#include "models/files/tokenizer_config.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// Real ones have a few thousand.
constexpr std::size_t most_chat_template_bytes = 1 << 20;
static_assert(most_chat_template_bytes < most_gguf_text_bytes);

constexpr std::string_view gguf_template_key = "tokenizer.chat_template";

/// `field` is a template, or a list of named ones.
const std::string& default_chat_template(const JsonField& field) {
  if (!field.is(JsonKind::list)) return field.text();
  for (const JsonField& entry : field.items()) {
    if (entry["name"].text() == "default") return entry["template"].text();
  }
  field.reject("it must have a template named \"default\"");
}

void add_named_tokens(const JsonField& settings, std::map<std::string, std::string>& tokens) {
  for (const JsonField& field : settings.members()) {
    const std::string name(field.key());
    if (!name.ends_with("_token")) continue;
    if (field.is(JsonKind::null)) tokens.erase(name);
    if (field.is(JsonKind::text)) tokens[name] = field.text();
    if (field.is(JsonKind::object)) tokens[name] = field["content"].text();
  }
}

ChatConfig read_folder_chat_config(const std::filesystem::path& folder) {
  const JsonFile file = JsonFile::or_empty(folder / tokenizer_config_name);
  const JsonField settings = file.root();
  settings["sanitize_control_tokens"].require_off();

  ChatConfig config;
  if (is_present(folder / chat_template_name)) {
    const InputFile own(folder / chat_template_name);
    config.source = own.read_text(0, std::min<std::uint64_t>(own.size(), most_chat_template_bytes + 1));
    config.origin = own.path();
  } else if (!settings["chat_template"].is_off()) {
    config.source = default_chat_template(settings["chat_template"]);
    config.origin = (folder / tokenizer_config_name).string() + ": chat_template";
  } else {
    throw_invalid(
        "{} has no chat template, in {} or in {}; leave out --chat, or use a model made for chat. Offline, "
        "the template may just not be cached",
        folder.string(), chat_template_name, tokenizer_config_name);
  }

  add_named_tokens(settings, config.special_tokens);
  // A config that lists the added tokens replaces the older file.
  if (!settings["added_tokens_decoder"]) {
    add_named_tokens(JsonFile::or_empty(folder / special_tokens_map_name).root(), config.special_tokens);
  }
  return config;
}

ChatConfig read_gguf_chat_config(const GgufFile& file) {
  if (file[gguf_template_key].is_off()) {
    throw_invalid("{} has no chat template, in {}; leave out --chat, or use a model made for chat",
                  file.path(), gguf_template_key);
  }
  ChatConfig config{.source = file[gguf_template_key].text(),
                    .origin = fmt::format("{}: {}", file.path(), gguf_template_key),
                    .special_tokens = {}};
  std::multimap<std::int32_t, std::string> names;
  for (const auto& [name, key] : {std::pair("bos_token", "tokenizer.ggml.bos_token_id"),
                                  std::pair("eos_token", "tokenizer.ggml.eos_token_id"),
                                  std::pair("unk_token", "tokenizer.ggml.unknown_token_id"),
                                  std::pair("pad_token", "tokenizer.ggml.padding_token_id")}) {
    if (const std::optional<std::int32_t> id = read_gguf_token_id(file, key)) names.emplace(*id, name);
  }
  visit_gguf_tokens(file, [&](std::int32_t id, const std::string& text, TokenKind) {
    for (auto [named, end] = names.equal_range(id); named != end; ++named) {
      config.special_tokens[named->second] = text;
    }
  });
  return config;
}

}  // namespace

bool has_chat_template(const std::filesystem::path& model) {
  if (is_gguf(model)) return !GgufFile(open_input_file(model))[gguf_template_key].is_off();
  return is_present(model / chat_template_name) ||
         !JsonFile::or_empty(model / tokenizer_config_name).root()["chat_template"].is_off();
}

ChatConfig read_chat_config(const std::filesystem::path& model) {
  ChatConfig config = is_gguf(model) ? read_gguf_chat_config(GgufFile(open_input_file(model)))
                                     : read_folder_chat_config(model);
  if (config.source.size() > most_chat_template_bytes) {
    throw_invalid("{}: a chat template may have at most {} bytes", config.origin, most_chat_template_bytes);
  }
  config.source = std::string(skip_byte_order_marks(config.source));
  return config;
}

}  // namespace collectives::detail
