#include "command/inputs.h"

#include <malloc.h>

#include "base/errors.h"
#include "command/placement.h"
#include "models/files/hub.h"

namespace collectives::tools {
namespace {

/// Decoding is greedy unless a flag asks for sampling. The model's settings then fill in the other flags.
detail::Sampling choose_sampling(const DecodingFlags& flags, const detail::GenerationConfig& model,
                                 std::vector<std::string>& notes) {
  std::vector<const char*> given;
  if (flags.top_k) given.push_back("--top-k");
  if (flags.top_p) given.push_back("--top-p");
  if (flags.seed) given.push_back("--seed");
  if (flags.temperature == 0) {
    for (const char* flag : given) {
      notes.push_back(fmt::format("{} has no effect, since --temperature 0 is greedy", flag));
    }
    return {};
  }
  if (!flags.temperature && given.empty()) {
    if (model.do_sample)
      notes.emplace_back("decoding is greedy; give --seed to sample with the model's settings");
    return {};
  }
  if (!model.sampling_refusal.empty()) detail::throw_invalid("{}", model.sampling_refusal);
  return {.temperature = flags.temperature.value_or(model.temperature > 0 ? model.temperature : 1),
          .top_k = flags.top_k.value_or(model.top_k),
          .top_p = flags.top_p.value_or(model.top_p),
          .min_p = model.min_p,
          .seed = flags.seed.value_or(0)};
}

std::vector<detail::Tokens> encode_prompts(const std::vector<Prompt>& texts, const GenerateInputs& inputs) {
  std::vector<detail::Tokens> prompts;
  for (const Prompt& prompt : texts) {
    const std::string name = fmt::format("prompt {} ({})", prompts.size() + 1, prompt.source);
    if (prompt.text.empty()) detail::throw_invalid("{} is empty", name);
    try {
      prompts.push_back(inputs.chat ? inputs.encode_chat(inputs.opening, prompt.text)
                                    : inputs.tokenizer->encode(prompt.text));
    } catch (const Error& error) {
      detail::throw_error(error.code(), "{}: {}", name, error.what());
    }
  }
  return prompts;
}

}  // namespace

detail::LlamaFiles fetch_model(const GenerateFlags& flags, detail::Progress& progress) {
  // A download that stalls ends by itself.
  progress.excuse();
  const std::filesystem::path path =
      detail::locate_model(flags.model, detail::HubOptions::from_environment());
  progress.advance();
  return detail::LlamaFiles(path);
}

GenerateInputs::GenerateInputs(const GenerateFlags& flags, detail::LlamaFiles files, std::optional<int> ranks,
                               const std::optional<std::vector<Prompt>>& texts, detail::Progress& progress)
    : model(std::move(files)), plan(first_plan(flags, model, ranks, notes)) {
  if (!texts) return;
  sampling = choose_sampling(flags.decoding, model.config.generation, notes);
  progress.advance();
  tokenizer.emplace(model.path);
  if (tokenizer->size() > model.config.vocabulary_size) {
    detail::throw_invalid("{} has ids up to {}, but vocab_size is {} in {}",
                          (model.path / "tokenizer.json").string(), tokenizer->size() - 1,
                          model.config.vocabulary_size, model.config.path);
  }
  stop_strings = flags.stop_strings;
  if (flags.chat) chat.emplace(model.path);
  if (flags.system) opening.push_back({"system", *flags.system});
  if (flags.is_conversation()) {
    // A template that cannot be used should say so before the model is loaded and a message is typed.
    encode_chat(opening, "?");
  } else {
    prompts = encode_prompts(*texts, *this);
    detail::check_prompts(model.config, prompts);
  }
  // What parsing the tokenizer left free would otherwise stay resident beside the weights.
  ::malloc_trim(0);
}

detail::Tokens GenerateInputs::encode_chat(std::vector<detail::ChatMessage> earlier,
                                           const std::string& message) const {
  earlier.push_back({"user", message});
  return chat->encode(earlier, *tokenizer);
}

}  // namespace collectives::tools
