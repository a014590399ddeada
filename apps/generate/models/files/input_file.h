#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "base/fd.h"
#include "base/memory.h"

namespace collectives::detail {

/// A regular file that is read by position, so threads can share it. It is never mapped: one that shrinks
/// gives an error rather than SIGBUS.
class InputFile {
 public:
  /// Throws invalid_argument if it is missing, unreadable or no regular file.
  explicit InputFile(const std::filesystem::path& path);
  virtual ~InputFile() = default;

  const std::string& path() const noexcept { return path_; }
  /// When it was opened.
  std::uint64_t size() const noexcept { return size_; }
  /// Of its size and times then, so that it differs once the file has been changed or replaced.
  std::uint64_t stamp() const noexcept { return stamp_; }

  /// Fills `out` or throws. It allocates nothing.
  virtual void read(std::uint64_t offset, MutableBytes out) const;
  std::string read_text(std::uint64_t offset, std::size_t bytes) const;

 protected:
  InputFile(std::string path, Fd fd, std::uint64_t size, std::uint64_t stamp)
      : path_(std::move(path)), fd_(std::move(fd)), size_(size), stamp_(stamp) {}

  const Fd& descriptor() const noexcept { return fd_; }

 private:
  std::string path_;
  Fd fd_;
  std::uint64_t size_ = 0;
  std::uint64_t stamp_ = 0;
};

using FileOpener = std::function<std::shared_ptr<const InputFile>(const std::filesystem::path&)>;
inline std::shared_ptr<const InputFile> open_input_file(const std::filesystem::path& path) {
  return std::make_shared<InputFile>(path);
}

/// Whether anything has this name, even a broken link: a damaged file must not pass for an absent one.
bool is_present(const std::filesystem::path& path);

}  // namespace collectives::detail
