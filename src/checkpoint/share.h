#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/layout.h"
#include "checkpoint/storage.h"

namespace collectives::detail {

/// Goes on from `checksum`, which starts at 0.
std::uint64_t add_to_checksum(std::uint64_t checksum, Bytes bytes);
/// The size of each data shard of an image.
std::size_t data_shard_bytes(const ParityGroup& parity_group, std::size_t image_bytes);
/// One number for the checksums of an image's shards.
std::uint64_t digest_of(std::span<const std::uint64_t> checksums);
std::uint64_t digest_of(const ParityGroup& parity_group, Bytes image);

/// What one rank keeps of one checkpoint. Ranks here are those of the group that saved it.
struct Share {
  /// The `rank` of one that has no shards, since its process has joined later.
  static constexpr int outsider = -1;

  /// What is the same on all ranks.
  std::string describe() const;
  /// An outsider's.
  static Share described(std::string_view description);

  const ParityGroup& parity_group() const { return layout->parity_group_of(rank); }
  /// Shorter data shards count as padded with zeros to this size.
  std::size_t parity_shard_bytes(const ParityGroup& of) const;
  /// This rank's.
  MutableBytes shard(int position) const;
  /// The positions whose shards no longer match their checksums.
  std::vector<int> find_corrupt() const;

  /// Names the checkpoint on all ranks. A version may be saved twice, but each save draws a new id.
  std::uint64_t id = 0;
  std::uint64_t version = 0;
  std::shared_ptr<const CodeLayout> layout{};
  int rank = 0;
  /// By rank.
  std::vector<std::uint64_t> shard_bytes{};
  std::vector<std::uint64_t> digests{};
  std::vector<int> original_ranks{};

  Storage image{};
  Storage parity{};
  /// By position.
  std::vector<std::uint64_t> checksums{};
};

}  // namespace collectives::detail
