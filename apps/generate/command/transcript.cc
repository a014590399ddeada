#include "command/transcript.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/errors.h"

namespace collectives::tools {
namespace {

/// The file holds the count of printed bytes, and then one of these for each token.
struct TranscriptEntry {
  std::uint32_t sequence;
  std::int32_t token;
  detail::Ending ending;
};

off_t offset_of_entry(std::size_t index) {
  return static_cast<off_t>(sizeof(std::uint64_t) + index * sizeof(TranscriptEntry));
}

}  // namespace

Transcript::Transcript() : file_(::memfd_create("transcript", 0)) {
  if (!file_) detail::throw_errno("make a memory file for the text");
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
