#include "checkpoint/share.h"

#include <isa-l/crc64.h>

#include <numeric>

#include "base/hash.h"
#include "checkpoint/image.h"

namespace collectives::detail {

std::uint64_t add_to_checksum(std::uint64_t checksum, Bytes bytes) {
  return crc64_ecma_refl(checksum, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

std::size_t data_shard_bytes(const ParityGroup& parity_group, std::size_t image_bytes) {
  const std::size_t step = Image::alignment * parity_group.data_shards();
  return (image_bytes + step - 1) / step * Image::alignment;
}

std::uint64_t digest_of(std::span<const std::uint64_t> checksums) {
  return std::accumulate(checksums.begin(), checksums.end(), std::uint64_t{0}, mix);
}

std::uint64_t digest_of(const ParityGroup& parity_group, Bytes image) {
  const std::size_t size = image.size() / parity_group.data_shards();
  std::vector<std::uint64_t> checksums;
  for (; !image.empty(); image = image.subspan(size))
    checksums.push_back(add_to_checksum(0, image.first(size)));
  return digest_of(checksums);
}

std::string Share::describe() const {
  WireWriter writer;
  layout->write(writer.put(id).put(version));
  return writer.put(shard_bytes).put(digests).put(original_ranks).take();
}

Share Share::described(std::string_view description) {
  WireReader reader(description);
  return {.id = reader.get<std::uint64_t>(),
          .version = reader.get<std::uint64_t>(),
          .layout = std::make_shared<const CodeLayout>(CodeLayout::read(reader)),
          .rank = outsider,
          .shard_bytes = reader.get<std::vector<std::uint64_t>>(),
          .digests = reader.get<std::vector<std::uint64_t>>(),
          .original_ranks = reader.get<std::vector<int>>()};
}

std::size_t Share::parity_shard_bytes(const ParityGroup& of) const {
  std::size_t longest = 0;
  for (const int member : of.ranks) longest = std::max<std::size_t>(longest, shard_bytes[member]);
  return longest;
}

MutableBytes Share::shard(int position) const {
  const ParityGroup& mine = parity_group();
  const bool is_data = position < mine.data_shards();
  const MutableBytes all = (is_data ? image : parity).bytes();
  const std::size_t size = all.size() / (is_data ? mine.data_shards() : mine.parity_shards);
  return all.subspan(size * (is_data ? position : position - mine.data_shards()), size);
}

std::vector<int> Share::find_corrupt() const {
  std::vector<int> corrupt;
  for (int position = 0; position < std::ssize(checksums); ++position) {
    if (add_to_checksum(0, shard(position)) != checksums[position]) corrupt.push_back(position);
  }
  return corrupt;
}

}  // namespace collectives::detail
