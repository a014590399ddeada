#include "cuda/loader.h"

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <vector>

#include "base/config.h"

namespace collectives::detail {
namespace {

using Path = std::filesystem::path;

std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

/// The active environments first, and then that of each Python that could be run.
std::vector<Path> python_prefixes() {
  std::vector<Path> prefixes;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = environment_variable(name)) prefixes.emplace_back(*prefix);
  }
  if (const auto home = environment_variable("HOME")) prefixes.push_back(Path(*home) / ".local");
  std::istringstream search_path(environment_variable("PATH").value_or(""));
  for (std::string folder; std::getline(search_path, folder, ':');) prefixes.push_back(Path(folder) / "..");
  return prefixes;
}

std::vector<Path> toolkit_folders() {
  std::vector<Path> folders;
  for (const char* name : {"NCCL_HOME", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    const auto home = environment_variable(name);
    if (home) folders.insert(folders.end(), {Path(*home) / "lib64", Path(*home) / "lib"});
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  for (const Path& prefix : python_prefixes()) {
    for (const Path& python : entries_of(prefix / "lib")) {
      if (!python.filename().string().starts_with("python3")) continue;
      for (const char* packages : {"site-packages", "dist-packages"}) {
        for (const Path& wheel : entries_of(python / packages / "nvidia")) folders.push_back(wheel / "lib");
      }
    }
  }
  // Which code is loaded must not depend on the working directory.
  std::erase_if(folders, [](const Path& folder) { return folder.is_relative(); });
  return folders;
}

}  // namespace

SharedLibrary open_toolkit_library(const std::string& soname) {
  SharedLibrary library = open_system_library(soname);
  if (library.handle != nullptr) return library;
  for (const Path& folder : toolkit_folders()) {
    std::error_code error;
    if (!std::filesystem::exists(folder / soname, error)) continue;
    library = open_system_library(folder / soname);
    if (library.handle != nullptr) return library;
  }
  library.problem += ". Put the folder that holds it in LD_LIBRARY_PATH";
  return library;
}

}  // namespace collectives::detail
