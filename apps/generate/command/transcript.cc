#include "command/transcript.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/errors.h"

namespace collectives::tools {
namespace {

/// The file holds the count of printed bytes, a byte that is set once it is closed, and then one of these for
/// each token.
struct TranscriptEntry {
  std::uint32_t sequence;
  std::int32_t token;
  detail::Ending ending;
};

constexpr off_t closed_offset = sizeof(std::uint64_t);
/// No entry then lies across two pages, so a writer that is killed leaves none in part.
constexpr std::size_t entry_bytes = 16;
static_assert(sizeof(TranscriptEntry) <= entry_bytes);

off_t offset_of_entry(std::size_t index) { return static_cast<off_t>((1 + index) * entry_bytes); }

}  // namespace

Transcript::Transcript() : file_(::memfd_create("transcript", 0)) {
  if (!file_) detail::throw_errno("make a memory file for the text");
}

// The kernel lifts a lock when its process ends.
Transcript::Transcript(int descriptor) : file_(descriptor) {
  refuse_if_closed();
  struct flock whole{};
  whole.l_type = F_WRLCK;
  struct flock held = whole;
  if (::fcntl(descriptor, F_GETLK, &held) == 0 && held.l_type != F_UNLCK && held.l_pid > 0)
    ::kill(held.l_pid, SIGKILL);
  if (::fcntl(descriptor, F_SETLKW, &whole) != 0) detail::throw_errno("lock the memory file of the text");
  refuse_if_closed();
  added_ = tokens().size();
}

void Transcript::close() noexcept {
  // After a failure here, another rank could at worst add to a text that has ended.
  [[maybe_unused]] const ssize_t written = ::pwrite(file_.get(), "c", 1, closed_offset);
}

void Transcript::refuse_if_closed() const {
  if (char mark = 0; ::pread(file_.get(), &mark, 1, closed_offset) == 1 && mark != 0) {
    throw Error(ErrorCode::unavailable, "it cannot go on for the first rank, which has ended the output");
  }
}

void Transcript::add(const detail::NewToken& token) {
  const TranscriptEntry entry{static_cast<std::uint32_t>(token.sequence), token.token, token.ending};
  if (::pwrite(file_.get(), &entry, sizeof entry, offset_of_entry(added_++)) != sizeof entry) {
    detail::throw_errno("keep the text in its memory file");
  }
}

std::vector<detail::NewToken> Transcript::tokens() const {
  std::vector<detail::NewToken> tokens;
  for (TranscriptEntry entry{};
       ::pread(file_.get(), &entry, sizeof entry, offset_of_entry(tokens.size())) == sizeof entry;) {
    tokens.push_back({.sequence = entry.sequence, .token = entry.token, .ending = entry.ending});
  }
  return tokens;
}

void Transcript::set_printed_bytes(std::uint64_t bytes) noexcept {
  // After a failure here, text could at worst be printed twice.
  [[maybe_unused]] const ssize_t written = ::pwrite(file_.get(), &bytes, sizeof bytes, 0);
}

std::uint64_t Transcript::printed_bytes() const {
  std::uint64_t bytes = 0;
  return ::pread(file_.get(), &bytes, sizeof bytes, 0) == sizeof bytes ? bytes : 0;
}

}  // namespace collectives::tools
