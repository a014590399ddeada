#pragma once

#include <collectives/checkpoint.h>

#include <string>
#include <vector>

#include "checkpoint/storage.h"

namespace collectives::detail {

/// A rank's state as one run of bytes: a table of contents, and then the buffers. So the code protects the
/// names along with the data, and no rank need know another's. It borrows the buffers.
class Image {
 public:
  /// Of every buffer and every shard.
  static constexpr std::size_t alignment = 64;

  /// Throws invalid_argument, or `unavailable` for a GPU that is not there.
  Image(const std::vector<checkpoint::NamedBuffer>& state, Stream stream);

  std::size_t size() const noexcept { return size_; }
  /// The GPU that any of it is on, or else the CPU.
  Device device() const noexcept { return device_; }

  /// Writes what is on the GPU to its places in `whole`.
  void download(MutableBytes whole) const;
  /// Writes the rest of `part`, which starts at `offset` and may go on past the end.
  void write(MutableBytes part, std::size_t offset) const;

  /// Of what those two wrote. Its checksums must have been found right. Empty storage gives no buffers.
  static checkpoint::SavedState read(std::uint64_t version, int saved_by, const Storage& storage);
  static int saver_of(const checkpoint::SavedState& state) noexcept { return state.saved_by_; }

 private:
  struct Piece {
    std::size_t offset;
    ConstBuffer data;
  };

  std::shared_ptr<const std::string> contents_;  // a piece points into it
  std::vector<Piece> pieces_;
  std::size_t size_ = 0;
  Device device_ = Device::cpu();
  Stream stream_;
};

/// Throws as Image's constructor does, unless `out` can be written.
void check_destination(std::string_view name, const Buffer& out, Stream stream);
/// From the CPU. It has finished when this returns.
void copy_out(Bytes saved, const Buffer& out, Stream stream);

}  // namespace collectives::detail
