#pragma once

#include <optional>

#include "algorithms/peers.h"
#include "backends/network/hosts.h"
#include "backends/shm/shm_transport.h"

namespace collectives::detail {

/// Shared memory inside each host and the network between hosts, so that data which several ranks of a
/// host give or need crosses the network once. A host's first rank, its leader, speaks for it. The other
/// ranks use the network only in an all-to-all, or where few peers save a copy. Hosts may hold any ranks, in
/// any number. The exchange's peers are the team's ranks.
class TwoLevelTransport final : public Transport {
 public:
  TwoLevelTransport(Roster roster, Hosts hosts, const Segment& segment, Exchange& exchange, Team& team);

  bool begin(const Op& op, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void gather(Bytes mine, MutableBytes all, int root, Watch& watch) override;
  void scatter(Bytes all, MutableBytes mine, int root, Watch& watch) override;
  void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  struct Stages {
    Reduction inside;
    Reduction between;
  };

  Stages stages_of(const Reduction& reduction) const;
  const std::vector<int>& neighbours() const { return hosts_.ranks[host_]; }
  /// Runs an all-to-all inside the host with local_to_ and local_from_, and clears them.
  void all_to_all_locally(Watch& watch);

  void all_gather_directly(Bytes mine, std::span<const MutableBytes> into, Watch& watch);
  void all_gather_through_leaders(Bytes mine, std::span<const MutableBytes> into, Watch& watch);
  /// Where `rank` stands when the ranks are listed host by host.
  std::size_t place_of(int rank) const { return hosts_.starts[hosts_.of[rank]] + hosts_.index_of[rank]; }
  /// The pieces of this host's ranks, in a list of all ranks' pieces in that order.
  MutableBytes host_part(MutableBytes packed) const;

  Hosts hosts_;
  int host_;
  std::size_t largest_host_ = 0;
  std::size_t smallest_host_ = SIZE_MAX;
  std::size_t inline_limit_;
  std::size_t chunk_bytes_;
  Exchange& exchange_;
  ShmTransport local_;
  // These two are only on leaders.
  std::vector<int> leader_ranks_;
  std::optional<Peers> leaders_;
  std::vector<Bytes> local_to_;
  std::vector<MutableBytes> local_from_;
  std::vector<MutableBytes> blocks_;  // of the current all_gather
};

}  // namespace collectives::detail
