#include "models/files/partial_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/errors.h"
#include "base/sizes.h"
#include "models/files/hub_cache.h"

namespace collectives::detail {
namespace {

constexpr std::string_view partial_file_line = "collectives: parts of a file, version 1\n";
constexpr std::uint64_t partial_data_start = 4096;
constexpr char block_is_held = 1;

std::uint64_t blocks_in(std::uint64_t bytes) {
  return round_up(bytes, PartialFile::block_bytes) / PartialFile::block_bytes;
}

Fd open_partial_file(const std::filesystem::path& path, std::uint64_t size) {
  Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file ||
      ::ftruncate(file.get(), static_cast<off_t>(partial_data_start + size + blocks_in(size))) != 0) {
    throw_errno("write " + path.string());
  }
  write_at(file, path, 0, partial_file_line);
  return file;
}

}  // namespace

PartialFile::PartialFile(const std::filesystem::path& path, std::uint64_t size, std::uint64_t stamp)
    : InputFile(path, open_partial_file(path, size), size, stamp) {}

bool PartialFile::holds(std::uint64_t block) const {
  if (block >= blocks_in(size())) return false;
  char mark = 0;
  InputFile::read(partial_data_start + size() + block, std::as_writable_bytes(std::span(&mark, 1)));
  return mark == block_is_held;
}

void PartialFile::read(std::uint64_t offset, MutableBytes out) const {
  if (out.empty()) return;
  const std::uint64_t end = offset + out.size();
  for (std::uint64_t block = offset / block_bytes; block < blocks_in(end); ++block) {
    if (end <= size() && holds(block)) continue;
    throw_invalid("{}: this copy lacks bytes {} to {}, which only the first host has", path(), offset, end);
  }
  InputFile::read(partial_data_start + offset, out);
}

std::vector<ByteRange> PartialFile::missing(std::vector<ByteRange> wanted) const {
  std::ranges::sort(wanted, {}, &ByteRange::begin);
  std::vector<ByteRange> runs;
  std::uint64_t block = 0;
  for (const ByteRange& range : wanted) {
    for (block = std::max(block, range.begin / block_bytes); block < blocks_in(std::min(range.end, size()));
         ++block) {
      if (holds(block)) continue;
      const std::uint64_t begin = block * block_bytes;
      if (runs.empty() || runs.back().end != begin) runs.push_back({begin, begin});
      runs.back().end = std::min(begin + block_bytes, size());
    }
  }
  return runs;
}

void PartialFile::write(std::uint64_t offset, std::string_view bytes) const {
  write_at(descriptor(), path(), partial_data_start + offset, bytes);
}

void PartialFile::commit(const std::vector<ByteRange>& written) const {
  if (::fdatasync(descriptor().get()) != 0) throw_errno("write " + path());
  for (const ByteRange& range : written) {
    const std::uint64_t first = range.begin / block_bytes;
    write_at(descriptor(), path(), partial_data_start + size() + first,
             std::string(blocks_in(range.end) - first, block_is_held));
  }
}

}  // namespace collectives::detail
