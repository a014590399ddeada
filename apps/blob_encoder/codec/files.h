// The files that the program reads and writes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/fd.h"

namespace blob {

/// A regular file. Threads can share it. Errors are invalid_argument, and name it.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  const std::string& path() const noexcept { return path_; }
  std::size_t size() const noexcept { return size_; }
  std::string read(std::size_t offset, std::size_t bytes) const;
  /// Throws if it has grown, or has more than its size says, as in /proc.
  std::string read_all() const;

 private:
  std::string path_;
  collectives::detail::Fd fd_;
  std::size_t size_ = 0;
};

/// Whether `path` is the file that `descriptor` has open, as /dev/stdout is for 1.
bool is_open_as(const std::filesystem::path& path, int descriptor);
/// A device, a pipe, or this process's stdout or stderr, which cannot be replaced.
bool is_stream(const std::filesystem::path& path);
/// With its parents. Throws invalid_argument.
void make_folder(const std::filesystem::path& path);

/// Throws invalid_argument if write_whole() is bound to fail, so that a long run need not find out.
void check_writable(const std::filesystem::path& path);

/// Afterwards the file has either all of `bytes` or what it had before. A stream is written directly.
void write_whole(const std::filesystem::path& path, std::string_view bytes);

/// 32 bytes.
std::string sha256(std::string_view bytes);
std::string to_hex(std::string_view bytes);

}  // namespace blob
