#include "planner/analyze/files.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "base/errors.h"
#include "planner/analyze/labels.h"

namespace collectives::detail {
namespace {

std::vector<std::string> list_folder(const std::string& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> files;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, error);
  for (; !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    const std::string name = to_lower_case(entry->path().filename().string());
    std::error_code ignored;
    if (name.starts_with('.')) {
      entry.disable_recursion_pending();
    } else if ((name.ends_with(".json") || name.ends_with(".gz") || name.ends_with(".trace")) &&
               entry->is_regular_file(ignored)) {
      files.push_back(entry->path().string());
    }
  }
  if (error) throw_invalid("cannot list the folder {}: {}", folder, error.message());
  std::ranges::sort(files, [](const std::string& a, const std::string& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

}  // namespace

TracePaths list_trace_files(const std::vector<std::string>& paths) {
  TracePaths found;
  std::set<std::filesystem::path> seen;
  const auto add = [&](const std::string& path, bool was_found) {
    if (std::filesystem::path(path).filename() == "model_layers.json") {
      if (found.model_layers.empty()) found.model_layers = path;
      return;
    }
    std::error_code error;
    const std::filesystem::path real = std::filesystem::canonical(path, error);
    if (!error && !seen.insert(real).second) return;
    const std::uintmax_t bytes = std::filesystem::file_size(path, error);
    found.traces.push_back({path, error ? 0 : bytes, was_found});
  };
  for (const std::string& path : paths) {
    if (std::error_code ignored; !std::filesystem::is_directory(path, ignored)) {
      add(path, false);
      continue;
    }
    for (const std::string& file : list_folder(path)) add(file, true);
  }
  return found;
}

}  // namespace collectives::detail
