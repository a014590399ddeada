// Spans of bytes, and memory that processes share.
#pragma once

#include <collectives/buffer.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "base/fd.h"

namespace collectives::detail {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.size_bytes()};
}
inline MutableBytes bytes_of(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.size_bytes()};
}

/// At most `length` bytes from `offset` on; empty past the end.
template <class Byte>
std::span<Byte> slice(std::span<Byte> bytes, std::size_t offset, std::size_t length) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(length, bytes.size() - offset));
}

/// Whether a string move, as memcpy() uses for long copies, would crawl. An EPYC 7003 takes 17 times as long
/// if the target lies just after the source within a page, as memory from malloc() does after an aligned
/// buffer.
inline bool slows_string_move(const std::byte* to, const std::byte* from) noexcept {
  return (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from) - 1) % 4096 < 31;
}

void copy_without_string_move(std::byte* to, Bytes from) noexcept;

/// Copies, unless there is nothing to copy or it is already there.
inline void copy_bytes(std::byte* to, Bytes from) {
  if (from.empty() || to == from.data()) return;
  if (from.size() > 2048 && slows_string_move(to, from.data())) return copy_without_string_move(to, from);
  std::memcpy(to, from.data(), from.size());
}

/// A zeroed file in memory. It has no name, so only those who are handed it can map it, it is gone
/// with its last user however that exits, and the size of /dev/shm does not limit it.
Fd make_memory_file(std::size_t bytes);

/// A shared mapping of a whole file.
class Mapping {
 public:
  /// Forked children get only what the caller uses, so that they do not keep the job's memory alive.
  enum class Use { by_library, read_only, by_caller };

  Mapping() = default;
  Mapping(const Fd& file, std::size_t bytes, Use use = Use::by_library);
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const noexcept { return bytes_.data(); }
  std::size_t size() const noexcept { return bytes_.size(); }

 private:
  ForkMark mark_;
  MutableBytes bytes_;
};

}  // namespace collectives::detail
