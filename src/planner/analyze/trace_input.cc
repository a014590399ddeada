#include "planner/analyze/trace_input.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "planner/analyze/event_parser.h"

namespace collectives::detail {
namespace {

/// With the parser's index, it stays in a 1 MiB cache.
constexpr unsigned trace_read_bytes = 256 << 10;

}  // namespace

void TraceInput::Close::operator()(gzFile_s* file) const noexcept { gzclose(file); }

TraceInput::TraceInput(std::string path, ReadProgress progress)
    : path_(std::move(path)), progress_(std::move(progress)), buffer_(1 + parser_padding) {
  file_.reset(gzopen(path_.c_str(), "rbe"));
  if (!file_) throw_invalid("cannot open {}: {}", path_, std::generic_category().message(errno));
  gzbuffer(file_.get(), trace_read_bytes / 4);
}

bool TraceInput::read_more(std::size_t bytes) {
  if (begin_ > 1 && !ended_) {
    std::memmove(buffer_.data() + 1, buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 1) - 1;
  }
  while (end_ - begin_ < bytes && !ended_) {
    buffer_.resize(std::max(buffer_.size(), end_ + trace_read_bytes + parser_padding));
    const int count = gzread(file_.get(), buffer_.data() + end_, trace_read_bytes);
    end_ += std::max(count, 0);
    ended_ = count <= 0;
    int code = Z_OK;
    const std::string_view problem = gzerror(file_.get(), &code);
    if (code != Z_OK) {
      // zlib puts the path first.
      fail(end_ - begin_, fmt::format("cannot {} it{}", code == Z_ERRNO ? "read" : "unpack",
                                      problem.substr(problem.starts_with(path_) ? path_.size() : 0)));
    }
    if (const auto stored = gzoffset(file_.get()); progress_ && stored >= 0) progress_(stored);
  }
  return end_ - begin_ >= bytes;
}

/// Reads the file again, so that good files do not pay for counting lines. A pipe gets only the byte.
std::string TraceInput::describe_place(std::uint64_t place) {
  std::string byte = fmt::format("byte {}", place);
  gzclearerr(file_.get());
  if (gzrewind(file_.get()) != 0) return byte;
  std::string text(trace_read_bytes, '\0');
  std::uint64_t line = 1;
  std::uint64_t line_start = 0;
  for (std::uint64_t done = 0; done < place;) {
    const int count = gzread(file_.get(), text.data(), std::min<std::uint64_t>(text.size(), place - done));
    if (count <= 0) return byte;
    const std::string_view piece(text.data(), count);
    line += std::ranges::count(piece, '\n');
    if (const auto last = piece.rfind('\n'); last != std::string_view::npos) line_start = done + last + 1;
    done += count;
  }
  return fmt::format("line {}, column {} ({})", line, place - line_start + 1, byte);
}

void TraceInput::fail(std::size_t offset, std::string_view what) {
  throw_invalid("{}: {}: {}", path_, describe_place(position_ + offset), what);
}

}  // namespace collectives::detail
