#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/log.h"
#include "control/message.h"
#include "control/stall.h"
#include "net/event_loop.h"

namespace collectives::detail {

struct LinkUpLimit;
class DataNetwork;
class Overlay;
class Team;
class WireReader;

/// One world's knowledge of who is alive and what each rank is doing. None of it depends on rank 0 or on the
/// store.
///
/// Its members are fixed. Newcomers make a new world with the survivors, so nothing grows with the number of
/// ranks that have come and gone. Ranks here are plane ranks: indices of `world().members`. Users see world
/// ranks instead.
class ControlPlane {
 public:
  /// How often the control thread looks after things, and how long a sleeping wait goes unchecked.
  static constexpr Milliseconds tick_period{50};
  /// A rank that has not answered a query for this long counts as silent.
  static constexpr Milliseconds patience{500};
  /// The id of the data network that takes the world's own TCP connections.
  static constexpr std::uint64_t tcp_network = 0;

  /// Returns once this rank has its first links.
  ControlPlane(Admission admission, const LinkUpLimit& limit);
  ~ControlPlane();

  /// Starts delivering messages. Until then they are held, so that the first teams can register.
  void open();

  int rank() const noexcept { return world_.rank; }
  int size() const noexcept { return static_cast<int>(world_.members.size()); }
  const Admission& world() const noexcept { return world_; }
  const Config& config() const noexcept { return world_.job->options.config; }
  Logger logger() const noexcept { return config().logger(world_.members[rank()].world_rank); }
  bool is_local(int other) const noexcept {
    return world_.members[other].host == world_.members[rank()].host;
  }
  /// Whether floods are costly, and most ranks hear of each other only through relays.
  bool is_large() const noexcept;
  Overlay& overlay() noexcept { return *overlay_; }
  EventLoop& loop() noexcept { return loop_; }

  /// A team gets its messages between these two calls. Messages for no team are dropped. detach() tells the
  /// other members.
  void attach(Team& team);
  void detach(Team& team) noexcept;
  /// Runs `chore` on the control thread for as long as the result lives. It holds the plane's lock, so it may
  /// send and take teams' mail and fail them, but no more.
  std::shared_ptr<void> every_tick(std::function<void()> chore);
  /// The world's network of that id, which `make` gives if there is none yet.
  DataNetwork& data_network(std::uint64_t id, const std::function<std::unique_ptr<DataNetwork>()>& make);

  bool anyone_gone() const noexcept { return anyone_gone_.load(std::memory_order_acquire); }
  /// When this rank learnt that the other's process had ended.
  std::optional<TimePoint> gone_since(int other);
  /// About when the other's data last came, by any network.
  TimePoint last_data_from(int other);

  /// The failure that a rank's last call threw, in whichever group. While it has one, the ranks behind that
  /// failure, and not it, are to blame for its being late or gone.
  std::optional<Failure> last_error_of(int other);
  /// Tells every rank, so that whoever sees this one go has already heard why.
  void set_last_error(const std::optional<Failure>& error);
  bool has_last_error() const noexcept { return has_last_error_.load(std::memory_order_relaxed); }

  /// Reads another rank's failure. A rank that was cut off blames the other side, whose ranks hear of that
  /// once the network has healed. If this rank is one of those, and knows that it was running, it blames that
  /// rank instead.
  Failure weigh_failure(std::string_view bytes) const;

  /// Empty for a rank of another host.
  RankStatus read_page(int other) const;

  /// Whether a rank that has wanted a survey since `due` should make it now. In a large world a survey is
  /// costly and all ranks want one at once, so they take turns, and the first one's verdict usually serves
  /// all.
  bool is_turn_to_survey(TimePoint due) const noexcept;
  /// Makes sure, soon, that this rank's latest floods get past any relays that have stopped. It takes no
  /// lock.
  void check_reach() noexcept;
  /// Asks every rank for its status. Calling it `patience` before survey() spares that the wait.
  void probe();
  /// A rank that got over an error after `excused_since` is still catching up, and is shown with it if
  /// the ranks behind it are still silent.
  std::vector<Sighting> survey(TimePoint excused_since = TimePoint::max());
  /// Fails this rank's teams in which another rank is stuck waiting for it.
  void release_waiters(std::span<const Sighting> sightings, const Failure& failure);

  /// What a rank has said of the ranks that it would go on without.
  struct Will {
    /// Ascending.
    std::vector<int> disowned;
    /// Whether the rank has ended for certain, so that it can change it no more.
    bool is_last = false;
  };
  /// Adds to this rank's will, which whoever is certain of its death then knows. quorum.h says why.
  void disown(std::span<const int> ranks) { amend_will(ranks, 1); }
  /// Takes back one disown() of each.
  void reinstate(std::span<const int> ranks) { amend_will(ranks, -1); }
  /// If this rank has witnessed the other's end, or has been told by a witness.
  std::optional<Will> last_will_of(int other);
  /// Asks every rank, and waits as survey() does. A running rank gives its own will, and a witness a dead
  /// one's.
  std::map<int, Will> collect_wills(std::span<const int> ranks);

 private:
  struct Peer {
    int row = -1;  // in the status page
    bool owes_receipt = false;
    std::optional<TimePoint> gone_since;
    bool is_back = false;  // it has answered since then
    std::optional<TimePoint> silent_since;
    std::uint64_t answered = 0;  // the last query that it answered
    RankStatus status;
    std::vector<int> unreachable;
    std::optional<Failure> last_error;
    Failure former_error;
    TimePoint recovered{};
    std::optional<Will> will;
    int times_disowned = 0;
  };

  struct Departure {
    std::uint64_t team;
    std::uint64_t completed;
  };

  void start(const LinkUpLimit& limit);
  void on_message(int from, Message message);
  void tick();
  DataNetwork* find_network(std::uint64_t id);
  std::vector<DataNetwork*> networks();
  /// On the control thread, without the lock.
  std::vector<int> unreachable_peers();
  void answer(int to, const Message& query);
  void amend_will(std::span<const int> ranks, int change);
  // These need the lock.
  void dispatch(int from, Message message);
  void mark_gone(int other, TimePoint since);
  void ask_everyone();
  void take_answer(int from, const Message& answer);
  void send_heartbeat();
  void tell_departures();
  void route_around_the_silent();
  RankStatus read_status(WireReader& body) const;
  std::optional<Will> find_will(int other);

  Admission world_;
  int local_count_ = 0;
  StatusPage page_;
  EventLoop loop_;
  std::unique_ptr<Overlay> overlay_;

  std::mutex networks_mutex_;
  std::map<std::uint64_t, std::unique_ptr<DataNetwork>> networks_;

  std::mutex mutex_;  // taken before any team's
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::optional<Fd> page_file_;
  bool open_ = false;
  std::deque<std::pair<int, std::optional<Message>>> held_;  // no message: the rank is gone
  std::unordered_map<std::uint64_t, Team*> teams_;
  std::list<std::function<void()>> chores_;
  int recent_departures_ = 0;
  std::vector<Departure> untold_departures_;
  std::uint64_t queries_ = 0;
  std::multiset<int> wanted_wills_;
  std::string last_heartbeat_;
  std::atomic<TimePoint> others_last_query_{};
  std::atomic<TimePoint> reach_in_doubt_since_{};
  std::optional<TimePoint> route_around_at_;
  std::atomic<TimePoint> last_tick_{Clock::now()};
  std::atomic<TimePoint> last_pause_{};
  std::atomic<bool> anyone_gone_{false};
  std::atomic<bool> has_last_error_{false};
};

}  // namespace collectives::detail
