#pragma once

#include <collectives/group.h>

#include <array>
#include <optional>
#include <vector>

#include "pipeline/arrivals.h"
#include "pipeline/meter.h"
#include "pipeline/packet.h"

namespace collectives::detail {

/// Moves packets between stages. Manifests and results go over the CPU group. A payload goes over a device
/// group if either end is on a GPU. Its receive is issued only once its envelope has come, by which time the
/// sender has launched all the work that makes it.
class StageLinks {
 public:
  /// The sends of one result.
  using Posted = std::array<Work, 3>;

  StageLinks(const GroupCoordinator& group, const StageStreams& streams, StageMeter& meter)
      : group_(group), streams_(streams), meter_(meter) {}

  /// A collective.
  void connect();

  /// Sends `out` to a neighbour and receives `in` from it; either may be null. The neighbour makes the mirror
  /// image of this call. `patience` is for the envelope.
  void exchange(bool with_next, Packet* out, Packet* in, std::optional<Milliseconds> patience = {});

  /// Waits until the GPU has filled a result, and throws if a transfer that it rests on has failed.
  void await(const Packet& result);
  void send_result(Packet& result);
  /// Does not wait for the first rank, which may be sending, so it opens the ring that the stages would form.
  /// The first rank has taken all but the last `unread` results, this one included.
  Posted post_result(Packet& result, std::int64_t unread);
  void receive_result(Packet& result);

  /// Waits, with the deadline, for a stream and for all transfers on the GPU.
  void synchronize(Stream stream);
  void throw_if_failed() const;
  /// The pipeline's own groups, which fail together.
  std::vector<GroupCoordinator> groups() const;

 private:
  struct Route {
    int peer;
    Arrivals::Channel channel;
    ProcessGroup& payloads;
  };

  void move(const Route& route, Packet* out, Packet* in, std::optional<Milliseconds> patience);
  StageMeter::Span describe(const Packet& packet, bool is_send, int peer) const;

  GroupCoordinator group_;
  /// Takes every other link, because NCCL runs one communicator's calls in turn, and a stage's next receive
  /// would wait for a send to end. Across communicators it waits only for that to start.
  std::optional<GroupCoordinator> odd_links_;
  const StageStreams& streams_;
  StageMeter& meter_;
  std::vector<std::uint8_t> on_gpu_;
  Arrivals arrivals_;
  /// How many of the latest results of streams were small.
  std::int64_t small_results_ = 0;
};

}  // namespace collectives::detail
