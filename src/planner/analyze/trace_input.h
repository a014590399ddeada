#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

struct gzFile_s;  // NOLINT(readability-identifier-naming)

namespace collectives::detail {

/// Gets the number of the file's stored bytes that have been read.
using ReadProgress = std::function<void(std::uint64_t)>;

/// A sliding window on a file or a pipe, which it unpacks if it is gzip.
class TraceInput {
 public:
  /// Throws invalid_argument if it cannot be opened.
  TraceInput(std::string path, ReadProgress progress);

  /// The bytes that are read and not yet consumed. The one before them may be written, and `parser_padding`
  /// after them may be read.
  std::span<char> window() noexcept { return {buffer_.data() + begin_, end_ - begin_}; }
  /// Reads until the window has `bytes`, which may move it. Returns false if the file ends first.
  bool fill(std::size_t bytes) { return end_ - begin_ >= bytes || read_more(bytes); }
  void consume(std::size_t bytes) noexcept {
    begin_ += bytes;
    position_ += bytes;
  }
  /// Of the window, in the unpacked text.
  std::uint64_t position() const noexcept { return position_; }

  /// Throws invalid_argument naming the file and the place `offset` bytes into the window.
  [[noreturn]] void fail(std::size_t offset, std::string_view what);

 private:
  struct Close {
    void operator()(gzFile_s* file) const noexcept;
  };

  bool read_more(std::size_t bytes);
  std::string describe_place(std::uint64_t place);

  std::string path_;
  ReadProgress progress_;
  std::unique_ptr<gzFile_s, Close> file_;
  std::vector<char> buffer_;
  std::size_t begin_ = 1;
  std::size_t end_ = 1;
  std::uint64_t position_ = 0;
  bool ended_ = false;
};

}  // namespace collectives::detail
