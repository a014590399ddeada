#pragma once

#include "algorithms/peers.h"
#include "backends/cpu/transport.h"

namespace collectives::detail {

/// Collectives among ranks that share no memory. The exchange's peers are the team's ranks.
class NetworkTransport final : public Transport {
 public:
  NetworkTransport(Exchange& exchange, const Roster& roster);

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
  Peers peers_;
};

}  // namespace collectives::detail
