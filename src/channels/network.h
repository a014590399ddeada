#pragma once

#include <map>
#include <unordered_set>

#include "base/wait.h"
#include "channels/multiplexer.h"
#include "control/control_plane.h"
#include "control/data_network.h"

namespace collectives::detail {

/// A world's channels of one kind. A pair of ranks gets its channel when it first has something to say, and
/// all their groups share it. Callers move the data on their own threads; the control thread only wakes those
/// that sleep. Ranks here are plane ranks.
class Network : public DataNetwork {
 public:
  using LaneId = Multiplexer::LaneId;

  virtual std::string_view name() const noexcept = 0;

  /// Lanes of that id take data for as long as the result lives. Peers must not write to them before.
  std::shared_ptr<void> open(LaneId id);

  void tick() override;
  std::vector<int> unreachable_peers() override;
  TimePoint last_arrival(int peer) override;
  bool can_close() override;

 protected:
  explicit Network(ControlPlane& plane);

  /// Starts to make the channel, which ends in attach() or fail() on the multiplexer, here and at the peer.
  virtual void connect(int peer) = 0;
  /// Whether a channel is a TCP socket, which is reset if something reaches it after its process has ended.
  virtual bool has_sockets() const noexcept { return false; }

  ControlPlane& plane() const noexcept { return plane_; }
  Multiplexer& multiplexer(int peer) { return find(peer).multiplexer; }
  std::function<void()> waker(int peer);

 private:
  friend class Lane;

  struct Peer {
    Peer(Network& network, int peer);

    int rank;
    std::atomic<bool> has_sleepers{false};
    std::vector<Doorbell*> sleepers;
    std::atomic<bool> is_requested{false};
    std::atomic<TimePoint> last_arrival{};
    Multiplexer multiplexer;  // last, since its channel may wake the sleepers until it is gone
  };
  struct Interest {
    std::uint32_t events = 0;
    std::vector<Peer*> peers;
  };

  Peer& find(int peer);
  std::vector<Peer*> all_peers();
  void wake(Peer& peer);
  void watch(Peer& peer, Channel::Readiness readiness);
  void on_ready();

  ControlPlane& plane_;
  /// Descriptors are in it only while someone sleeps on them. In the loop's own set, every packet would wake
  /// the control thread.
  Fd epoll_;
  std::optional<EventLoop::Watcher> watcher_;
  unsigned ticks_ = 0;

  std::mutex mutex_;  // taken after a multiplexer's
  std::unordered_set<LaneId> open_;
  std::map<int, Interest> interests_;
  std::map<int, Peer> peers_;
};

/// One stream of bytes to and from one peer. Using it opens the channel. Nothing here waits; a channel that
/// has failed throws BrokenChannel, and a failure that is this rank's own throws Error.
class Lane {
 public:
  /// prepare_to_sleep() has `doorbell` rung.
  Lane(Network& network, int peer, Network::LaneId id, Doorbell& doorbell);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  /// See Multiplexer.
  std::size_t write(std::span<const Bytes> parts) { return peer_.multiplexer.write(id_, parts); }
  std::size_t read(MutableBytes into) { return peer_.multiplexer.read(id_, into); }
  bool has_sent() { return peer_.multiplexer.has_sent(id_, false); }
  /// has_sent(), and the data would arrive if this process ended now. The peer must be reading it.
  bool has_delivered() { return peer_.multiplexer.has_sent(id_, waits_for_answers_); }
  void let_go() { peer_.multiplexer.let_go(id_); }

  /// Call it after arming the doorbell, and try the lane once more before sleeping.
  void prepare_to_sleep();

 private:
  Network& network_;
  Network::Peer& peer_;
  Network::LaneId id_;
  Doorbell& doorbell_;
  bool waits_for_answers_;
};

}  // namespace collectives::detail
