#pragma once

#include "algorithms/exchange.h"
#include "backends/cpu/transport.h"

namespace collectives::detail {

/// Collectives over a mesh. Small calls take a logarithmic number of rounds. In large ones data goes
/// straight to the rank that reduces it, so a rank's traffic does not grow with the number of ranks,
/// and, unlike on a ring, 16-bit floats are rounded only once.
class NetworkTransport final : public FlatTransport {
 public:
  NetworkTransport(Exchange& mesh, const Roster& roster);

  Records& gather_records(const Signature& call, Bytes payload, Watch& watch) override;
  void reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) override;
  void reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                      Watch& watch) override;
  void broadcast(Bytes in, MutableBytes out, int root, Watch& watch) override;
  void all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) override;
  void all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) override;

 private:
  /// Every other rank, starting with the next, so that the ranks do not all turn to the same one first.
  template <class Visit>
  void for_each_peer(Visit visit) const {
    for (int step = 1; step < size(); ++step) visit((rank() + step) % size());
  }
  void send(int peer, Bytes bytes) { mesh_.send(team_rank(peer), bytes); }
  void receive(int peer, MutableBytes bytes) { mesh_.receive(team_rank(peer), bytes); }
  /// Room for a share from `rank`.
  MutableBytes scratch(int rank, std::size_t bytes);
  void reduce_share(const Reduction& reduction, Bytes own, std::byte* out);

  Exchange& mesh_;
  std::size_t share_bytes_;
  std::vector<std::byte> packed_;
  Records records_;
  std::unique_ptr<std::byte[]> scratch_;
};

}  // namespace collectives::detail
