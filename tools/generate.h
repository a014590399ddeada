// The parts of `collectives generate`.
#pragma once

#include <collectives/types.h>

#include <optional>
#include <string>
#include <vector>

#include "models/sampler.h"

namespace collectives::tools {

struct StageDevice {
  std::string name = "auto";
  /// Unset for "auto" and "cuda", which take the rank's own GPU.
  std::optional<Device> device{};
};

struct GenerateFlags {
  std::string model;
  std::vector<std::string> prompts;
  std::vector<std::string> prompt_files;
  std::size_t max_tokens = 128;
  bool ignore_eos = false;
  detail::Sampling sampling;

  std::optional<int> stages;
  std::optional<int> threads;
  std::optional<int> micro_batches;
  std::string plan;
  /// One for all stages, or one for each.
  std::vector<StageDevice> devices{1};

  bool json = false;
  std::string logits_file;
  /// About flags that have no effect.
  std::vector<std::string> notes;
  /// All but the prompts and their files, for starting the ranks.
  std::vector<std::string> arguments;
};

/// Starts the stages, or is one of them.
void run_generate(const GenerateFlags& flags);

}  // namespace collectives::tools
