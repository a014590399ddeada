#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace collectives::detail {

struct TracePath {
  std::string path;
  /// 0 for a pipe.
  std::uint64_t bytes = 0;
  /// Found in a folder, so it need not be a trace.
  bool was_found = false;
};

struct TracePaths {
  std::vector<TracePath> traces;
  /// The first file called model_layers.json, or empty.
  std::string model_layers;
};

/// Replaces each folder by the JSON and gzip files anywhere below it, rank2 before rank10. Each file
/// comes once.
TracePaths list_trace_files(const std::vector<std::string>& paths);

}  // namespace collectives::detail
