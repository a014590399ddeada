#include "checkpoint/restore.h"

#include "base/errors.h"
#include "base/text.h"
#include "base/wire.h"
#include "checkpoint/collective_step.h"
#include "checkpoint/damage.h"
#include "checkpoint/image.h"

namespace collectives::detail {
namespace {

template <class Step>
auto in_step(GroupCoordinator& group, const Step& step) {
  return collective_step(group, "restoring a checkpoint", step);
}

/// This rank's shares of the versions that all survivors have, newest first.
std::vector<Share> common_shares(const ShareStore& store, GroupCoordinator& group) {
  const std::optional<Share> stored = store.stored();
  std::vector<Share> shares;
  std::vector<std::uint64_t> ids;
  for (const std::optional<Share>& share : {store.offered(), stored}) {
    if (!share) continue;
    shares.push_back(*share);
    ids.push_back(share->id);
  }
  const std::string newest =
      stored ? fmt::format("version {} (checkpoint {:x})", stored->version, stored->id) : "";
  std::vector<std::string> newest_by_rank;
  bool any_stored = false;
  for (const std::string& report : group.all_gather_bytes(encode(ids, newest))) {
    WireReader reader(report);
    const auto theirs = reader.get<std::vector<std::uint64_t>>();
    std::erase_if(shares, [&](const Share& share) { return std::ranges::count(theirs, share.id) == 0; });
    const auto text = reader.get<std::string>();
    any_stored = any_stored || !text.empty();
    newest_by_rank.push_back(text.empty() ? "no checkpoint" : text);
  }
  if (!shares.empty() || !any_stored) return shares;
  // Each rank holds the share that it calls its newest, so with no share in common the ranks differ.
  fail_and_throw(group, group
                            .find_disagreement(newest_by_rank, "the ranks have no checkpoint in common",
                                               "Only ranks that saved together can restore together.")
                            .value());
}

/// The newest version that can be rebuilt, or else the oldest.
std::optional<Damage> choose_version(const ShareStore& store, GroupCoordinator& group) {
  std::optional<Damage> damage;
  for (Share& share : common_shares(store, group)) {
    if (!damage.emplace(group, std::move(share)).objection()) break;
  }
  return damage;
}

/// By lost member: its heir.
std::map<int, int> agree_on_heirs(GroupCoordinator& group, const Damage& damage,
                                  const checkpoint::ChooseHeir& choose_heir) {
  const std::vector<int>& world_ranks = damage.share().layout->world_ranks();
  std::map<int, int> heirs;
  std::string mine;
  const std::vector<std::string> all = in_step(group, [&] {
    for (const int member : damage.lost_members()) {
      const int heir =
          choose_heir ? choose_heir(world_ranks[member]) : static_cast<int>(heirs.size()) % group.size();
      mine += fmt::format("{}world rank {} to rank {}", heirs.empty() ? "" : ", ", world_ranks[member], heir);
      heirs[member] = heir;
    }
    return group.all_gather_bytes(mine);
  });
  const std::string headline =
      fmt::format("contract violation in group {}, restoring a checkpoint: the ranks disagree on the heirs",
                  quote(group.name()));
  if (const auto violation =
          group.find_disagreement(all, headline, "choose_heir must say the same on every rank.")) {
    throw Error(*violation);
  }
  for (const auto& [member, heir] : heirs) {
    if (heir >= 0 && heir < group.size()) continue;
    throw_invalid("the heir of world rank {} is {}, but must be a rank of the survivors' group, from 0 to {}",
                  world_ranks[member], heir, group.size() - 1);
  }
  return heirs;
}

/// Returns the images that this rank inherits, by member.
std::map<int, Storage> rebuild_images(GroupCoordinator& group, const Damage& damage,
                                      const std::map<int, int>& heirs) {
  const Share& share = damage.share();
  std::map<int, Storage> images;
  for (const auto& [member, heir] : heirs) {
    if (heir != group.rank()) continue;
    images[member].prepare(share.shard_bytes[member] * share.layout->parity_group_of(member).data_shards());
  }
  compute_targets(group, damage.repairs(heirs, images));
  return images;
}

/// The world ranks whose rebuilt state is not what they saved. That takes damage which no shard's checksum
/// shows, such as a byte that changed on its way to be encoded.
std::vector<int> find_wrongly_rebuilt(GroupCoordinator& group, const Damage& damage,
                                      std::map<int, Storage> images) {
  const Share& share = damage.share();
  if (damage.has_corrupt_state()) images[share.rank] = share.image;
  std::vector<int> mine;
  for (const auto& [member, image] : images) {
    if (digest_of(share.layout->parity_group_of(member), image.bytes()) == share.digests[member]) continue;
    mine.push_back(share.layout->world_ranks()[member]);
  }
  std::vector<int> wrong;
  for (const std::string& report : group.all_gather_bytes(encode(mine))) {
    std::ranges::copy(WireReader(report).get<std::vector<int>>(), std::back_inserter(wrong));
  }
  std::ranges::sort(wrong);
  return wrong;
}

}  // namespace

std::optional<checkpoint::Restored> restore_from(ShareStore& store, GroupCoordinator& group,
                                                 const checkpoint::ChooseHeir& choose_heir) {
  const std::optional<Damage> damage = in_step(group, [&] { return choose_version(store, group); });
  store.adopt(damage ? std::optional(damage->share().id) : std::nullopt);
  if (!damage) return std::nullopt;
  if (const std::optional<Error> objection = damage->objection()) throw Error(*objection);

  const Share& share = damage->share();
  const std::map<int, int> heirs = agree_on_heirs(group, *damage, choose_heir);
  const std::map<int, Storage> images = in_step(group, [&] { return rebuild_images(group, *damage, heirs); });
  const std::vector<int> wrong = in_step(group, [&] { return find_wrongly_rebuilt(group, *damage, images); });
  if (!wrong.empty()) {
    throw Error(
        ErrorCode::unavailable,
        fmt::format("cannot restore version {}: what was rebuilt for world {} does not match its checksum",
                    share.version, format_ranks(wrong)),
        wrong);
  }
  checkpoint::Restored restored{Image::read(share.version, share.image), {}};
  for (const auto& [member, image] : images) {
    restored.inherited.emplace(share.layout->world_ranks()[member], Image::read(share.version, image));
  }
  return restored;
}

}  // namespace collectives::detail
