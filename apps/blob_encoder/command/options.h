// The command line of blob_encoder.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "codec/payload.h"

namespace blob {

extern const std::string_view usage;

/// Of all frames of a blob together, which take 512 MiB.
inline constexpr std::size_t most_symbols = std::size_t{1} << 24;

struct Options {
  bool decodes = false;
  std::vector<std::filesystem::path> inputs;
  std::filesystem::path output;
  std::optional<std::filesystem::path> g1;
  std::optional<std::filesystem::path> g2;
  std::size_t frames = 0;
  std::size_t frame_length = 0;
  /// By frame.
  std::vector<bool> uses;
  /// In lower case.
  std::optional<std::string> commitment;
  Form form = Form::coefficients;
  bool json = false;
  bool uses_gpu = false;
  /// Unset for the rank's own.
  std::optional<int> gpu;
  int threads = 0;
};

/// Nothing for --help. Throws invalid_argument naming the flag.
std::optional<Options> parse_options(std::span<char*> arguments);

}  // namespace blob
