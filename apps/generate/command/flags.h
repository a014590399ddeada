// The command line of `collectives generate`.
#pragma once

#include <collectives/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace collectives::tools {

struct StageDevice {
  std::string name = "auto";
  /// Unset for "auto" and "cuda", which take the rank's own GPU.
  std::optional<Device> device{};
};

/// Where one is unset, the model's generation_config.json decides.
struct DecodingFlags {
  std::optional<double> temperature;
  std::optional<std::size_t> top_k;
  std::optional<double> top_p;
  std::optional<std::uint64_t> seed;
  std::optional<float> repetition_penalty;
};

struct GenerateFlags {
  std::string model;
  std::vector<std::string> prompts;
  std::vector<std::string> prompt_files;
  bool chat = false;
  std::optional<std::string> system;
  std::vector<std::string> stop_strings;
  std::size_t max_tokens = 128;
  bool ignore_eos = false;
  DecodingFlags decoding;
  std::optional<DataType> cache_type;

  std::optional<int> stages;
  int tensor_parallel = 1;
  std::optional<int> threads;
  std::optional<int> micro_batches;
  std::string plan;
  bool keep_going = false;
  /// One for all ranks, or one for each.
  std::vector<StageDevice> devices{1};

  bool json = false;
  std::string logits_file;
  /// The descriptors of the Transcript and the OutputRelay, in the ranks that the command has started.
  std::optional<int> transcript;
  std::optional<int> relay;
  /// All but the prompts and their files, for starting the ranks.
  std::vector<std::string> arguments;

  bool has_plan_file() const noexcept { return !plan.empty() && plan != "auto" && plan != "even"; }
  bool has_prompts() const noexcept { return !prompts.empty() || !prompt_files.empty(); }
  bool is_conversation() const noexcept { return chat && !has_prompts(); }
};

/// Takes its texts out of `arguments`, the command line that is about to be parsed.
void add_generate_command(CLI::App& app, std::vector<std::string>& arguments);

/// Starts the stages, or is one of them.
void run_generate(const GenerateFlags& flags);

}  // namespace collectives::tools
