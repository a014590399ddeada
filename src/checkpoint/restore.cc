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

/// Which checkpoints the ranks hold.
struct Holdings {
  /// Newest first.
  std::vector<std::uint64_t> ids;
  /// By rank: its ids, and the one that it has stored, in words.
  std::vector<std::vector<std::uint64_t>> of_rank;
  std::vector<std::string> stored;
};

constexpr std::string_view no_checkpoint = "no checkpoint";

Holdings gather_holdings(GroupCoordinator& group, const std::optional<Share>& offered,
                         const std::optional<Share>& stored) {
  const auto id_of = [](const std::optional<Share>& share) {
    return share ? std::vector{share->id} : std::vector<std::uint64_t>();
  };
  const std::string text = stored ? fmt::format("version {} (checkpoint {:x})", stored->version, stored->id)
                                  : std::string(no_checkpoint);
  Holdings all;
  std::vector<std::uint64_t> older;
  for (const std::string& report : group.all_gather_bytes(encode(id_of(offered), id_of(stored), text))) {
    WireReader reader(report);
    std::vector<std::uint64_t>& theirs = all.of_rank.emplace_back();
    for (std::vector<std::uint64_t>* list : {&all.ids, &older}) {
      for (const std::uint64_t id : reader.get<std::vector<std::uint64_t>>()) {
        theirs.push_back(id);
        if (std::ranges::count(*list, id) == 0) list->push_back(id);
      }
    }
    all.stored.push_back(reader.get<std::string>());
  }
  std::erase_if(older, [&](std::uint64_t id) { return std::ranges::count(all.ids, id) != 0; });
  all.ids.insert(all.ids.end(), older.begin(), older.end());
  return all;
}

/// A collective. This rank's share of that checkpoint, if every rank has its own or has joined since.
std::optional<Share> find_common_share(GroupCoordinator& group, const Holdings& holdings, std::uint64_t id,
                                       const std::optional<Share>& own) {
  const auto holds = [&](int rank) { return std::ranges::count(holdings.of_rank[rank], id) != 0; };
  int holder = 0;
  while (!holds(holder)) ++holder;
  // After a restore that was cut short, the ranks may differ on who has taken whose place.
  Share share = Share::described(group.broadcast_bytes(own ? own->describe() : "", holder));
  for (int rank = 0; rank < group.size(); ++rank) {
    const bool has_saved_it = std::ranges::count(share.layout->world_ranks(), group.ranks()[rank]) != 0;
    if (!holds(rank) && (has_saved_it || holdings.stored[rank] != no_checkpoint)) return std::nullopt;
  }
  if (!own) return share;
  Share held = *own;
  held.layout = share.layout;
  return held;
}

/// The newest version that can be rebuilt, or else the oldest.
std::optional<Damage> choose_version(const ShareStore& store, GroupCoordinator& group) {
  const std::optional<Share> offered = store.offered();
  const std::optional<Share> stored = store.stored();
  const Holdings holdings = gather_holdings(group, offered, stored);
  std::optional<Damage> damage;
  for (const std::uint64_t id : holdings.ids) {
    const std::optional<Share> own = offered && offered->id == id ? offered
                                     : stored && stored->id == id ? stored
                                                                  : std::nullopt;
    std::optional<Share> share = find_common_share(group, holdings, id, own);
    if (share && !damage.emplace(group, std::move(*share)).objection()) break;
  }
  if (damage || std::ranges::count(holdings.stored, no_checkpoint) == group.size()) return damage;
  // Each rank holds the share that it calls its newest, so with no share in common the ranks differ.
  fail_and_throw(
      group, group
                 .find_disagreement(holdings.stored, "the ranks have no checkpoint in common",
                                    "Only ranks that saved together, and newcomers, can restore together.")
                 .value());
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
std::map<int, Storage> rebuild_images(GroupCoordinator& group, Damage& damage,
                                      const std::map<int, int>& heirs) {
  const Share& share = damage.share();
  std::map<int, Storage> images;
  for (const auto& [member, heir] : heirs) {
    if (heir != group.rank()) continue;
    images[member].prepare(share.shard_bytes[member] * share.layout->parity_group_of(member).data_shards());
  }
  damage.make_room();
  compute_targets(group, damage.repairs(heirs, images));
  return images;
}

/// The world ranks whose rebuilt state is not what they saved. That takes damage which no shard's checksum
/// shows, such as a byte that changed on its way to be encoded.
std::vector<int> find_wrongly_rebuilt(const Damage& damage, std::map<int, Storage> images) {
  const Share& share = damage.share();
  if (damage.has_corrupt_state()) images[share.rank] = share.image;
  std::vector<int> mine;
  for (const auto& [member, image] : images) {
    if (digest_of(share.layout->parity_group_of(member), image.bytes()) == share.digests[member]) continue;
    mine.push_back(share.layout->world_ranks()[member]);
  }
  return mine;
}

std::vector<int> gather_ranks(GroupCoordinator& group, const std::vector<int>& mine) {
  std::vector<int> wrong;
  for (const std::string& report : group.all_gather_bytes(encode(mine))) {
    std::ranges::copy(WireReader(report).get<std::vector<int>>(), std::back_inserter(wrong));
  }
  std::ranges::sort(wrong);
  return wrong;
}

}  // namespace

std::optional<checkpoint::Restored> restore_from(ShareStore& store, GroupCoordinator& group,
                                                 const std::vector<int>& hosts,
                                                 const checkpoint::ChooseHeir& choose_heir) {
  std::optional<Damage> damage = in_step(group, [&] { return choose_version(store, group); });
  store.adopt(damage ? std::optional(damage->share().id) : std::nullopt);
  if (!damage) return std::nullopt;
  if (const std::optional<Error> objection = damage->objection()) throw Error(*objection);

  const Share& share = damage->share();
  const std::map<int, int> heirs = agree_on_heirs(group, *damage, choose_heir);
  const std::map<int, Storage> images = in_step(group, [&] { return rebuild_images(group, *damage, heirs); });
  Share mended = damage->mended();
  const std::vector<int> wrong = in_step(group, [&] {
    const std::vector<int> mine = find_wrongly_rebuilt(*damage, images);
    // A successor has its share before any layout names it.
    if (damage->is_successor() && mine.empty()) store.store(mended);
    return gather_ranks(group, mine);
  });
  if (!wrong.empty()) {
    throw Error(
        ErrorCode::unavailable,
        fmt::format("cannot restore version {}: what was rebuilt for world {} does not match its checksum",
                    share.version, format_ranks(wrong)),
        wrong);
  }
  mended.layout = damage->present_layout(group.ranks(), hosts);
  if (share.rank != Share::outsider) store.store(mended);
  checkpoint::Restored restored{Image::read(share.version, share.rank, share.image), {}};
  for (const auto& [member, image] : images) {
    restored.inherited.emplace(share.layout->world_ranks()[member],
                               Image::read(share.version, member, image));
  }
  return restored;
}

}  // namespace collectives::detail
