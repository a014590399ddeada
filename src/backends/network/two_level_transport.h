#pragma once

#include <optional>

#include "backends/network/hosts.h"
#include "backends/network/network_transport.h"
#include "backends/shm/shm_transport.h"

namespace collectives::detail {

/// Shared memory inside each host and the network between hosts, so that data which several ranks of a
/// host give or need crosses the network once. A host's first rank, its leader, speaks for it in
/// reductions and broadcasts. Hosts may hold any ranks, in any number.
class TwoLevelTransport final : public Transport {
 public:
  TwoLevelTransport(Roster roster, Hosts hosts, const Segment& segment, Exchange& mesh, Team& team);

  bool begin(const Op& op, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  struct Stages {
    Reduction inside;
    Reduction between;
  };

  Stages stages_of(const Reduction& reduction) const;
  const std::vector<int>& neighbours() const { return hosts_.ranks[host_]; }
  /// Room for one chunk, which leaders use for partial results.
  MutableBytes scratch(std::size_t bytes);
  /// Runs an all-to-all inside the host with local_to_ and local_from_, and clears them.
  void all_to_all_locally(Watch& watch);

  Hosts hosts_;
  int host_;
  std::size_t largest_host_ = 0;
  std::size_t inline_limit_;
  std::size_t chunk_bytes_;
  Exchange& mesh_;
  ShmTransport local_;
  std::optional<NetworkTransport> leaders_;  // on leaders
  std::unique_ptr<std::byte[]> scratch_;
  std::vector<Bytes> local_to_;
  std::vector<MutableBytes> local_from_;
};

}  // namespace collectives::detail
