#pragma once

#include <collectives/group.h>

#include <map>
#include <optional>

#include "checkpoint/share.h"
#include "checkpoint/stripes.h"

namespace collectives::detail {

/// What has become of one checkpoint's shards, and how to make up for it. It is the same on all survivors.
/// A member is a rank of the group that saved.
class Damage {
 public:
  /// A collective, in which every survivor checks its share. An outsider that has taken a lost member's place
  /// becomes that member, all of whose shards then need mending.
  Damage(GroupCoordinator& survivors, Share share);

  const Share& share() const noexcept { return share_; }
  std::vector<int> lost_members() const;
  /// Whether this rank has just become a member.
  bool is_successor() const { return std::ranges::count(successors_, share_.rank) != 0; }
  /// Gives a successor the memory for its shards.
  void make_room();
  /// The share once the repairs are done.
  Share mended() const;
  /// The layout with the processes that hold the shares now. The lists are by rank of the survivors.
  std::shared_ptr<const CodeLayout> present_layout(const std::vector<int>& world_ranks,
                                                   const std::vector<int>& hosts) const;
  /// Whether this rank's own state has to be mended.
  bool has_corrupt_state() const;
  /// Why not all states can be rebuilt, if they cannot.
  std::optional<Error> objection() const;

  /// These mend corrupt shards in place, and write each lost member's image at its heir. Both maps are by
  /// member, and `images` has only those that this rank inherits.
  std::vector<RemoteStripe> repairs(const std::map<int, int>& heirs,
                                    const std::map<int, Storage>& images) const;

 private:
  static constexpr int gone = -1;

  bool is_missing(int member, int position) const;
  RemoteStripe repair(const ParityGroup& parity_group, int number, const std::map<int, int>& heirs,
                      const std::map<int, Storage>& images) const;

  Share share_;
  /// By member: its rank among the survivors, and the positions of its corrupt shards.
  std::vector<int> ranks_;
  std::vector<std::vector<int>> corrupt_;
  std::vector<int> successors_;
};

}  // namespace collectives::detail
