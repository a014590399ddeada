#include "checkpoint/damage.h"

#include <numeric>

#include "base/text.h"
#include "base/wire.h"

namespace collectives::detail {

Damage::Damage(GroupCoordinator& survivors, Share share)
    : share_(std::move(share)), ranks_(share_.shard_bytes.size(), gone), corrupt_(ranks_.size()) {
  std::vector<int> outsiders;
  for (int rank = 0;
       const std::string& report : survivors.all_gather_bytes(encode(share_.rank, share_.find_corrupt()))) {
    WireReader reader(report);
    if (const int member = reader.get<int>(); member == Share::outsider) {
      outsiders.push_back(rank);
    } else {
      ranks_[member] = rank;
      corrupt_[member] = reader.get<std::vector<int>>();
    }
    ++rank;
  }
  for (const int rank : outsiders) {
    const auto place = std::ranges::find(share_.original_ranks, survivors.rank_info(rank).original_rank);
    const auto member = static_cast<int>(place - share_.original_ranks.begin());
    if (place == share_.original_ranks.end() || ranks_[member] != gone) continue;
    ranks_[member] = rank;
    successors_.push_back(member);
    corrupt_[member].resize(share_.layout->parity_group_of(member).ranks.size());
    std::iota(corrupt_[member].begin(), corrupt_[member].end(), 0);
    if (rank == survivors.rank()) share_.rank = member;
  }
}

void Damage::make_room() {
  if (!is_successor()) return;
  const ParityGroup& parity_group = share_.parity_group();
  share_.image.prepare(share_.shard_bytes[share_.rank] * parity_group.data_shards());
  share_.parity.prepare(share_.parity_shard_bytes(parity_group) * parity_group.parity_shards);
}

std::shared_ptr<const CodeLayout> Damage::present_layout(const std::vector<int>& world_ranks,
                                                         const std::vector<int>& hosts) const {
  CodeLayout layout = *share_.layout;
  for (int member = 0; member < std::ssize(ranks_); ++member) {
    if (const int rank = ranks_[member]; rank != gone)
      layout.reassign(member, world_ranks[rank], hosts[rank]);
  }
  return std::make_shared<const CodeLayout>(std::move(layout));
}

Share Damage::mended() const {
  Share share = share_;
  for (int position = 0; is_successor() && position < share.parity_group().width(); ++position)
    share.checksums.push_back(add_to_checksum(0, share.shard(position)));
  return share;
}

std::vector<int> Damage::lost_members() const {
  std::vector<int> lost;
  for (int member = 0; member < std::ssize(ranks_); ++member) {
    if (ranks_[member] == gone) lost.push_back(member);
  }
  return lost;
}

bool Damage::has_corrupt_state() const {
  if (share_.rank == Share::outsider) return false;
  const std::vector<int>& positions = corrupt_[share_.rank];
  return !positions.empty() && positions[0] < share_.parity_group().data_shards();
}

bool Damage::is_missing(int member, int position) const {
  return ranks_[member] == gone || std::ranges::binary_search(corrupt_[member], position);
}

std::optional<Error> Damage::objection() const {
  const std::vector<int>& world_ranks = share_.layout->world_ranks();
  const auto world_ranks_of = [&](std::vector<int> members) {
    for (int& member : members) member = world_ranks[member];
    std::ranges::sort(members);
    return members;
  };
  for (const ParityGroup& parity_group : share_.layout->parity_groups()) {
    for (int stripe = 0; stripe < parity_group.width(); ++stripe) {
      std::vector<int> missing;
      std::vector<int> corrupt;
      for (int position = 0; position < parity_group.width(); ++position) {
        const int holder = parity_group.holder(stripe, position);
        if (!is_missing(holder, position)) continue;
        missing.push_back(holder);
        if (ranks_[holder] != gone && std::ranges::count(successors_, holder) == 0) corrupt.push_back(holder);
      }
      if (std::ssize(missing) <= parity_group.parity_shards) continue;
      std::string text = fmt::format(
          "cannot restore version {}: it could bear the loss of {} of world {}, but has lost {} (world {})",
          share_.version, parity_group.parity_shards, format_ranks(world_ranks_of(parity_group.ranks)),
          missing.size(), format_ranks(world_ranks_of(missing)));
      if (!corrupt.empty()) {
        text += fmt::format(", counting corrupt shards on world {}", format_ranks(world_ranks_of(corrupt)));
      }
      return Error(ErrorCode::unavailable, text + ". own_state() still gives each survivor its own.",
                   world_ranks_of(missing));
    }
  }
  return std::nullopt;
}

RemoteStripe Damage::repair(const ParityGroup& parity_group, int number, const std::map<int, int>& heirs,
                            const std::map<int, Storage>& images) const {
  const std::size_t parity_bytes = share_.parity_shard_bytes(parity_group);
  RemoteStripe stripe;
  for (int position = 0; position < parity_group.width(); ++position) {
    const int holder = parity_group.holder(number, position);
    const bool is_data = position < parity_group.data_shards();
    RemoteShard shard{.position = position,
                      .rank = ranks_[holder],
                      .size = is_data ? share_.shard_bytes[holder] : parity_bytes};
    if (holder == share_.rank) shard.bytes = share_.shard(position);
    if (!is_missing(holder, position)) {
      if (std::ssize(stripe.sources) < parity_group.data_shards()) stripe.sources.push_back(shard);
    } else if (shard.rank != gone) {
      stripe.targets.push_back(shard);
    } else if (is_data) {
      shard.rank = heirs.at(holder);
      if (images.contains(holder))
        shard.bytes = images.at(holder).bytes().subspan(position * shard.size, shard.size);
      stripe.targets.push_back(shard);
    }
  }
  return stripe;
}

std::vector<RemoteStripe> Damage::repairs(const std::map<int, int>& heirs,
                                          const std::map<int, Storage>& images) const {
  std::vector<RemoteStripe> stripes;
  std::map<int, int> load;
  for (const ParityGroup& parity_group : share_.layout->parity_groups()) {
    const int most_for_a_worker =
        (parity_group.width() + parity_group.data_shards() - 1) / parity_group.data_shards();
    for (int number = 0; number < parity_group.width(); ++number) {
      RemoteStripe stripe = repair(parity_group, number, heirs, images);
      if (stripe.targets.empty()) continue;
      stripe.worker = std::ranges::min(stripe.sources, {}, [&](const RemoteShard& shard) {
                        return load[shard.rank];
                      }).rank;
      ++load[stripe.worker];
      stripe.chunk_bytes = chunk_bytes_for(parity_group.width() * most_for_a_worker);
      stripes.push_back(std::move(stripe));
    }
  }
  return stripes;
}

}  // namespace collectives::detail
