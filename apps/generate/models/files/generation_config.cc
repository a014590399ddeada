#include "models/files/generation_config.h"

#include <collectives/error.h>

#include <algorithm>

#include "models/files/json_file.h"

namespace collectives::detail {
namespace {

[[noreturn]] void refuse_decoding(const JsonField& field) {
  field.reject("that option is not supported; remove it from the file to decode without it");
}

void refuse_unless_off(const JsonField& root, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (!root[key].is_off()) refuse_decoding(root[key]);
  }
}

void refuse_unless_one(const JsonField& root, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (root[key] && root[key].number() != 1) refuse_decoding(root[key]);
  }
}

void refuse_other_decoding(const JsonField& root) {
  refuse_unless_one(root,
                    {"num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"});
  refuse_unless_off(root, {"penalty_alpha", "dola_layers", "constraints", "force_words_ids", "sequence_bias",
                           "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "stop_strings",
                           "max_time", "token_healing", "force_bos_token_to_be_generated"});
  // For these, 0 and {} are settings.
  for (const char* key : {"forced_bos_token_id", "forced_eos_token_id", "watermarking_config"}) {
    if (root[key]) refuse_decoding(root[key]);
  }
}

std::size_t count_or_zero(const JsonField& field) { return field ? field.integer(0, INT32_MAX) : 0; }

/// One token or a list of them.
Tokens read_tokens(const JsonField& field, std::size_t vocabulary_size) {
  Tokens tokens;
  if (!field) return tokens;
  const auto last = static_cast<std::int64_t>(vocabulary_size) - 1;
  for (const JsonField& token : field.is(JsonKind::list) ? field.items() : std::vector{field}) {
    tokens.push_back(static_cast<std::int32_t>(token.integer(0, last)));
  }
  return tokens;
}

LogitsRules read_rules(const JsonField& root, const JsonField& model, std::size_t vocabulary_size) {
  const JsonField penalty = root["repetition_penalty"];
  LogitsRules rules{
      .repetition_penalty = penalty ? static_cast<float>(penalty.number(1e-6, 1e6)) : 1,
      .no_repeat_ngram_size = count_or_zero(root["no_repeat_ngram_size"]),
      .banned_first_tokens = read_tokens(root["begin_suppress_tokens"], vocabulary_size),
      .end_tokens = read_tokens((root["eos_token_id"] ? root : model)["eos_token_id"], vocabulary_size),
      .min_length = root["min_new_tokens"] ? 0 : count_or_zero(root["min_length"]),
      .min_new_tokens = count_or_zero(root["min_new_tokens"])};
  for (const std::int32_t token : read_tokens(root["suppress_tokens"], vocabulary_size)) {
    rules.banned_runs.push_back({token});
  }
  if (!root["bad_words_ids"]) return rules;
  for (const JsonField& word : root["bad_words_ids"].items()) {
    if (word.items().empty()) word.reject("it must hold a token");
    Tokens run = read_tokens(word, vocabulary_size);
    // As in transformers, a bad word cannot keep a sequence from ending.
    if (run.size() > 1 || std::ranges::count(rules.end_tokens, run[0]) == 0) {
      rules.banned_runs.push_back(std::move(run));
    }
  }
  return rules;
}

void read_sampling(const JsonField& root, GenerationConfig& config) {
  config.do_sample = root["do_sample"].boolean_or(false);
  if (root["temperature"]) config.temperature = root["temperature"].number(0, 100);
  config.top_k = count_or_zero(root["top_k"]);
  if (root["top_p"]) config.top_p = root["top_p"].number(0, 1);
  if (root["min_p"]) config.min_p = root["min_p"].number(0, 1);
  refuse_unless_one(root, {"typical_p"});
  refuse_unless_off(root, {"top_h", "epsilon_cutoff", "eta_cutoff"});
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const JsonField& model,
                                        std::size_t vocabulary_size) {
  const std::filesystem::path path = folder / generation_config_name;
  const JsonFile file = JsonFile::or_empty(path);
  const JsonField root = is_present(path) ? file.root() : model;
  refuse_other_decoding(root);
  GenerationConfig config;
  config.rules = read_rules(root, model, vocabulary_size);
  try {
    read_sampling(root, config);
  } catch (const Error& error) {
    config.sampling_refusal = error.what();
  }
  return config;
}

}  // namespace collectives::detail
