// Finding a model: in a folder, in the Hugging Face cache, or on the Hub.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/log.h"

namespace collectives::detail {

struct DownloadProgress {
  std::string_view file;
  std::uint64_t bytes = 0;  ///< Equals `total` once, in a file's last report.
  std::uint64_t total = 0;
};
using ProgressCallback = std::function<void(const DownloadProgress&)>;

/// Draws a bar on a terminal; anywhere else it writes a line for each quarter of a file.
ProgressCallback progress_bar(int fd = 2);

/// Where this user keeps the layers that other hosts have sent. Empty if no variable names a cache.
std::filesystem::path model_copies_folder();

struct HubOptions {
  std::string endpoint;
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  /// A file of certificate authorities; empty for the system's.
  std::string certificates;
  /// How long a server may stay silent when asked about a file, and when sending one.
  Milliseconds lookup_timeout = std::chrono::seconds(10);
  Milliseconds download_timeout = std::chrono::seconds(30);
  /// Before the first new attempt at a request. It doubles for each further one.
  Milliseconds retry_pause = std::chrono::milliseconds(500);
  ProgressCallback progress;
  Logger logger;

  /// From the variables that huggingface_hub reads. The progress goes to stderr.
  static HubOptions from_environment();
};

/// Returns a folder with config.json, or a GGUF file, which is the first part of a split one. `model` is the
/// path of one, or else OWNER/NAME or OWNER/NAME/FILE.gguf on the Hub, which is downloaded into the cache. A
/// folder or repository that has only GGUF files must have one model. Any number of processes may call it at
/// once. Throws invalid_argument for a model that does not exist or may not be read, and unavailable when
/// neither the Hub nor the cache has it to give.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options);

}  // namespace collectives::detail
