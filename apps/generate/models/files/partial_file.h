// A copy of some parts of another host's file. On disk it is one sparse file:
//
//   4096 bytes           a line that names the format and its version, so that it never passes for the
//   original the original's size  the blocks that have come, at their offsets, with holes between a byte a
//   block       1 once that block is safely on disk
//
// Processes can share one without a lock, since all that they write to a place is the same. The marks come
// last so that a file that is cut short loses them first.
#pragma once

#include <vector>

#include "models/files/input_file.h"

namespace collectives::detail {

struct ByteRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

class PartialFile final : public InputFile {
 public:
  static constexpr std::uint64_t block_bytes = 65536;

  /// Creates it if need be. `size` and `stamp` are the original's, and `path` must be for that original
  /// alone.
  PartialFile(const std::filesystem::path& path, std::uint64_t size, std::uint64_t stamp);

  /// Throws for a byte that has not come.
  void read(std::uint64_t offset, MutableBytes out) const override;

  /// The runs of blocks that hold any of these bytes and have not come, in order. The file's last block is
  /// short.
  std::vector<ByteRange> missing(std::vector<ByteRange> wanted) const;
  /// Whole blocks. They stay unreadable until commit().
  void write(std::uint64_t offset, std::string_view bytes) const;
  /// Waits until what was written is on disk, and then marks it.
  void commit(const std::vector<ByteRange>& written) const;

 private:
  bool holds(std::uint64_t block) const;
};

}  // namespace collectives::detail
