#include "checkpoint/save.h"

#include <fmt/core.h>

#include <random>

#include "checkpoint/collective_step.h"
#include "checkpoint/stripes.h"

namespace collectives::detail {
namespace {

/// Checks that all ranks save the same version, and fills in the share's id and every rank's shard size.
void announce_save(GroupCoordinator& group, checkpoint::Losses wanted, Share& share) {
  struct Announcement {
    std::uint64_t version;
    checkpoint::Losses wanted;
    std::uint64_t shard_bytes;
    std::uint64_t id;  // the first rank's counts
  };
  std::random_device entropy;
  const Announcement mine{share.version, wanted, share.shard(0).size(),
                          std::uniform_int_distribution<std::uint64_t>()(entropy)};
  std::vector<Announcement> all(static_cast<std::size_t>(group.size()));
  group.all_gather({&mine, sizeof mine, DataType::uint8},
                   {all.data(), all.size() * sizeof mine, DataType::uint8});

  std::vector<std::string> intents;
  std::vector<std::uint64_t> sizes;
  for (const Announcement& one : all) {
    intents.push_back(fmt::format("save version {}, to bear {}", one.version, describe_losses(one.wanted)));
    sizes.push_back(one.shard_bytes);
  }
  if (const auto violation = group.find_disagreement(intents, "the ranks disagree on the checkpoint",
                                                     "Every rank must save the same versions.")) {
    fail_and_throw(group, *violation);
  }
  share.id = all.front().id;
  share.shard_bytes = std::move(sizes);
  for (int rank = 0; rank < group.size(); ++rank)
    share.original_ranks.push_back(group.rank_info(rank).original_rank);
}

std::vector<RemoteStripe> stripes_to_encode(Share& share, const Image* unwritten) {
  const ParityGroup& parity_group = share.parity_group();
  const std::size_t parity_bytes = share.parity_shard_bytes(parity_group);
  std::vector<RemoteStripe> stripes(parity_group.ranks.size());
  for (int number = 0; number < parity_group.width(); ++number) {
    RemoteStripe& stripe = stripes[number];
    // The worker keeps one of the parity shards that it makes.
    stripe.worker = parity_group.holder(number, parity_group.width() - 1);
    stripe.chunk_bytes = chunk_bytes_for(parity_group.width());
    for (int position = 0; position < parity_group.width(); ++position) {
      const bool is_data = position < parity_group.data_shards();
      const int holder = parity_group.holder(number, position);
      RemoteShard& shard = (is_data ? stripe.sources : stripe.targets).emplace_back();
      shard = {
          .position = position, .rank = holder, .size = is_data ? share.shard_bytes[holder] : parity_bytes};
      if (holder != share.rank) continue;
      shard.bytes = share.shard(position);
      shard.visit = [image = is_data ? unwritten : nullptr, start = position * shard.size,
                     &checksum = share.checksums[position]](MutableBytes chunk, std::size_t offset) {
        if (image != nullptr) image->write(chunk, start + offset);
        checksum = add_to_checksum(checksum, chunk);
      };
    }
  }
  return stripes;
}

}  // namespace

void encode_share(GroupCoordinator& group, checkpoint::Losses wanted, Share share, const Image* unwritten,
                  ShareStore& store) {
  const ParityGroup& parity_group = share.parity_group();
  announce_save(group, wanted, share);
  share.parity.prepare(share.parity_shard_bytes(parity_group) * parity_group.parity_shards);
  share.checksums.assign(parity_group.ranks.size(), 0);
  compute_targets(group, stripes_to_encode(share, unwritten));

  // A rank's checksums go with it. These are for checking its state once that has been rebuilt.
  const std::uint64_t digest = digest_of(std::span(share.checksums).first(parity_group.data_shards()));
  share.digests.resize(share.shard_bytes.size());
  group.all_gather(std::span(&digest, 1), share.digests);

  const std::uint64_t id = share.id;
  store.offer(std::move(share));
  group.barrier();
  store.adopt(id);
}

}  // namespace collectives::detail
