#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "base/text.h"

namespace collectives::detail {

/// Empty if the file cannot be read.
inline std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// A temporary folder.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directory(path_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }
  std::string read(const std::string& name) const { return read_file(path_ + "/" + name); }
  void write(const std::string& name, const std::string& text) const {
    std::ofstream(path_ + "/" + name) << text;
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / ("collectives-" + random_hex(8));
};

}  // namespace collectives::detail
