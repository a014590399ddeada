#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/log.h"
#include "control/doorman.h"
#include "control/link.h"
#include "control/stall.h"

namespace collectives::detail {

class Team;

/// One world's knowledge of who is alive and what each rank is doing. Every pair of ranks has a link of
/// its own, so none of it depends on rank 0 or on the store. Ranks here are world ranks.
class ControlPlane {
 public:
  /// How often the control thread looks after things, and how long a sleeping wait goes unchecked.
  static constexpr Milliseconds tick_period{50};
  /// A rank that has not answered a query for this long counts as silent.
  static constexpr Milliseconds patience{500};

  /// Returns once this rank is linked to every other.
  ControlPlane(Admission admission, Config config);
  ~ControlPlane();

  /// Starts delivering messages. Until then they are held, so that the first teams can register.
  void open();

  int rank() const noexcept { return world_.rank; }
  int size() const noexcept { return static_cast<int>(world_.members.size()); }
  const Admission& world() const noexcept { return world_; }
  const Config& config() const noexcept { return config_; }
  Logger logger() const noexcept { return {.level = config_.log_level, .rank = rank()}; }
  bool is_local(int other) const noexcept {
    return world_.members[other].host == world_.members[rank()].host;
  }

  /// A team gets its messages between these two calls. Messages for no team are dropped.
  void attach(Team& team);
  void detach(Team& team) noexcept;
  /// Runs `chore` on the control thread for as long as the result lives. It holds the plane's lock, so it may
  /// send and take teams' mail and fail them, but no more.
  std::shared_ptr<void> every_tick(std::function<void()> chore);

  /// Never waits. A message to a rank that is gone is dropped.
  void send(int to, const Envelope& envelope, std::string_view body = {}, int fd = -1);
  /// A new TCP connection, which the other end gets as mail.
  Fd dial(int to, Purpose purpose, TimePoint deadline) const;
  /// Tells every rank that a team failed.
  void announce(std::uint64_t team, const Failure& failure);

  bool anyone_gone() const noexcept { return anyone_gone_.load(std::memory_order_acquire); }
  /// When this rank learnt that the other's process had ended.
  std::optional<TimePoint> gone_since(int other);
  /// Whether all that it sent here has arrived. News of its end can come first, from one of its neighbours.
  bool has_hung_up(int other) const { return other != rank() && peers_[other].link->is_closed(); }

  /// A rank's last_error is the failure that its last call threw, in whichever group. While it has one, the
  /// ranks behind that failure, and not it, are to blame for its being late or gone.
  std::optional<Failure> last_error_of(int other);
  /// Tells every rank, so that whoever sees this one go has already heard why.
  void set_last_error(const std::optional<Failure>& last_error);
  bool has_last_error() const noexcept { return has_last_error_.load(std::memory_order_relaxed); }

  /// Empty for a rank of another host.
  RankStatus read_page(int other) const;

  /// Asks every rank for its status. Calling it `patience` before survey() spares that the wait.
  void probe();
  /// A rank that got over a last_error after `excused_since` is still catching up, and is shown with it if
  /// the ranks behind it are still silent.
  std::vector<Sighting> survey(TimePoint excused_since = TimePoint::max());
  /// Fails this rank's teams in which another rank is stuck waiting for it.
  void release_waiters(std::span<const Sighting> sightings, const Failure& failure);

 private:
  struct Peer {
    std::unique_ptr<Link> link;  // set once, before the constructor returns
    int row = -1;                // in the status page
    std::optional<TimePoint> gone_since;
    std::optional<TimePoint> silent_since;
    std::uint64_t answered = 0;  // the last query that it answered
    RankStatus status;
    std::optional<Failure> last_error;
    Failure former_last_error;
    TimePoint recovered{};
    bool owes_receipt = false;
  };

  void link_up();
  void add_link(int other, Fd socket);
  void await_links(TimePoint deadline);
  void on_message(int from, Message message);
  void tick();
  // These need the lock.
  void dispatch(int from, Message message);
  void mark_gone(int other);
  void ask_everyone();
  void answer(int to, const Message& query);
  void take_answer(int from, const Message& answer);
  void send_heartbeat();

  Admission world_;
  Config config_;
  int local_count_ = 0;
  StatusPage page_;
  EventLoop loop_;

  std::mutex mutex_;  // taken before any team's
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  Fd page_file_;
  bool open_ = false;
  std::deque<std::pair<int, std::optional<Message>>> held_;  // no message: the link closed
  std::unordered_map<std::uint64_t, Team*> teams_;
  std::list<std::function<void()>> chores_;
  std::uint64_t queries_ = 0;
  std::string last_heartbeat_;
  std::atomic<bool> anyone_gone_{false};
  std::atomic<bool> has_last_error_{false};
  std::optional<Doorman> doorman_;
};

}  // namespace collectives::detail
