#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "bootstrap/admission.h"
#include "control/frame.h"
#include "control/link.h"
#include "net/connector.h"

namespace collectives::detail {

/// How long a world may take to link up.
struct LinkUpLimit {
  Milliseconds time;
  /// Set for a world that has a predecessor, where a failed attempt is simply repeated. Says whether to stop
  /// now.
  std::function<bool()> is_called_off{};
};

/// A world's control links: O(log n) to other hosts (topology.h), and any that a pair of ranks has needed
/// since. It carries messages, and finds which ranks are gone. Ranks here are plane ranks.
///
/// News floods: a rank passes it to all its links before it acts on it. Links keep order, so whoever hears of
/// an effect by a flood has heard of its cause, and a stopped or dead rank holds nothing up. Links that end
/// are replaced by links to the next ranks.
///
/// Its lock is taken after any other, and the handlers run on the loop's thread without it.
class Overlay {
 public:
  using RankPair = std::pair<int, int>;

  struct Handlers {
    std::function<void(int from, Message)> on_message;
    /// Called once for a rank, with the time of the first sign.
    std::function<void(int rank, TimePoint)> on_gone;
    std::function<void(int peer, Connection)> on_data_connection;
    std::function<void(int peer, const std::string& why)> on_no_data_connection;
  };

  /// Construct it before the loop starts. `timeout` is the world's.
  Overlay(EventLoop& loop, const Admission& world, Milliseconds timeout, Handlers handlers);

  /// Opens this rank's first links, and waits for them. Throws, naming the ranks that it lacks.
  void link_up(const LinkUpLimit& limit);
  /// Says that this rank is going, and waits until its messages are on their way.
  void leave(TimePoint deadline);

  // These never wait. Only send() opens a link.

  /// Messages to one rank arrive in order. Only ranks of one host can pass `fd`.
  void send(int to, const Envelope& envelope, std::string_view body = {}, int fd = -1);
  void multicast(std::span<const int> to, const Envelope& envelope, std::string_view body = {});
  /// Reaches at least `members`. It is for messages that any other rank ignores.
  void announce(std::span<const int> members, const Envelope& envelope, std::string_view body = {});
  void broadcast(const Envelope& envelope, std::string_view body = {});
  /// To a rank whose flood has just come. It is lost if a rank on the way has stopped since.
  void reply(int to, const Envelope& envelope, std::string_view body = {});
  /// The same where a lost reply would get this rank blamed. A link that has brought the question may be
  /// stuck in the other direction, as after a partition, so the reply floods if that is cheap or the link
  /// looks stuck.
  void reply_surely(int to, const Envelope& envelope, std::string_view body);

  bool is_local(int other) const noexcept {
    return world_.members[other].host == world_.members[world_.rank].host;
  }
  bool are_local(std::span<const int> ranks) const noexcept;
  bool spans_hosts() const noexcept { return spans_hosts_; }
  bool is_large() const noexcept { return spans_hosts_ && world_.members.size() > 16; }
  bool is_linked(int other);
  std::vector<int> remote_neighbours();
  /// This rank's numeric address on its link to the other.
  std::string own_address_towards(int other);
  /// Whether all that the rank sent here has arrived. News of its end can come first, from its neighbours.
  bool has_hung_up(int other);
  /// Whether this rank has given the other up for its silence alone, with no word of its death.
  bool is_presumed_dead(int other);

  /// Whether some ranks hear of others only through relays.
  bool can_split() const noexcept;
  /// Opens links to some of the `silent` ranks, if enough of them are neighbours to have cut the others off.
  void bypass(std::span<const int> silent);

  /// Tells every rank that two running ranks cannot reach each other.
  void report_broken_link(RankPair ends);
  /// All that any rank has reported. The lower rank of each comes first.
  std::set<RankPair> broken_links();
  /// Whether this rank's own link to a running rank has failed.
  bool is_cut_off_from(int other);

  // See ControlPlane::disown().

  /// Once this returns, no rank of another host can learn for certain of this one's death without learning
  /// `will`.
  void set_will(const std::vector<int>& will);
  /// The will of a rank of another host, if this one is certain that it has ended.
  std::optional<std::vector<int>> last_will_of(int other);
  /// Whether this rank has seen a rank of its own host end.
  bool has_seen_end_of(int other);

  Connector& connector() noexcept { return connector_; }

  // On the loop's thread.
  void tick();
  /// The ranks that this one's packets do not seem to reach.
  std::vector<int> unreachable_peers();

 private:
  struct Peer {
    std::unique_ptr<Link> link;
    /// Why the link could not be opened, or has ended without the peer's process.
    std::string problem;
    bool is_gone = false;
    /// Whether some rank has seen its process end.
    bool has_died = false;
    /// Which of its floods have come, and the neighbour that brought the latest.
    std::vector<bool> seen;
    int way_back = -1;

    std::unique_ptr<Link> lifeline;
    std::optional<std::vector<int>> will;
    bool has_certainly_ended = false;
  };
  /// What to tell the handlers once the lock is released. With no message, that the rank is gone.
  struct Event {
    int rank;
    std::optional<Message> message{};
    TimePoint since{};
  };
  using Events = std::vector<Event>;

  // overlay.cc: messages. These need the lock.
  FrameHeader header_of(const Envelope& envelope, Route route) const;
  void send_directly(int to, const Envelope& envelope, std::string_view body, int fd);
  void flood(const Envelope& envelope, std::string_view body, std::span<const int> recipients = {});
  void pass_on(std::string_view frame, int except);
  void queue(int to, std::string_view frame);
  void flush();
  void take(int neighbour, const ControlFrame& frame, Events& events);
  void on_readable(int peer, bool has_exited);
  void report(Events events);

  // overlay_links.cc: opening and losing links.
  Link& link_to(int peer);
  void on_connected(int peer, Connection connection);
  void on_failed(int peer, const std::string& why);
  void note_death(int rank, Events& events);
  void suspect(int rank);
  void take_link_news(int origin, const FrameHeader& header, Events& events);
  void replace_lost_links();
  /// Without the lock.
  void close_silent_links();
  Milliseconds longest_link_silence() const;
  void report_link(int one, int other);

  // overlay_lifelines.cc
  std::vector<int> wanted_lifelines() const;
  void open_lifeline(int peer);
  bool is_lifeline_settled(int peer) const;
  /// These are without the lock.
  void on_lifeline(int peer, Connection connection);
  void on_lifeline_readable(int peer);

  EventLoop& loop_;
  const Admission& world_;
  Milliseconds timeout_;
  Handlers handlers_;
  bool spans_hosts_;
  Connector connector_;

  std::mutex mutex_;
  std::condition_variable links_changed_;
  std::vector<Peer> peers_;
  std::vector<int> neighbours_;  // whose links are connected
  bool is_up_ = false;
  bool has_left_ = false;
  bool flush_is_posted_ = false;
  std::uint32_t floods_ = 0;
  std::size_t bypasses_ = 0;
  /// The latest floods, for a link that opens while they are spreading.
  std::deque<std::pair<TimePoint, std::string>> recent_;
  std::map<int, TimePoint> suspects_;
  std::set<RankPair> broken_links_;
  std::vector<int> will_;
  std::optional<TimePoint> replace_links_at_;
  TimePoint next_look_for_silence_{};
};

}  // namespace collectives::detail
