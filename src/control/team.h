#pragma once

#include <collectives/types.h>

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/wait.h"
#include "control/control_plane.h"
#include "control/mailbox.h"

namespace collectives::detail {

class Watch;

/// One process group as the control plane sees it: its members, who of them has left, whether it has
/// failed, and a mailbox for setting it up. Ranks here are ranks of the group, unless named otherwise.
///
/// Messages for a team that does not exist yet are dropped, so every member must have made its Team
/// before any member uses one.
class Team {
 public:
  /// Keeps a hook or a mailbox's answer registered. Once it is destroyed the hook is not running.
  using Subscription = std::shared_ptr<void>;

  /// `id` is the same on all members, and is no other team's. `label` is, say, `group "tp"`.
  Team(std::shared_ptr<ControlPlane> plane, std::uint64_t id, std::string label,
       std::vector<int> plane_ranks);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  /// Tells the other members that this rank left, and after which call.
  ~Team();

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return static_cast<int>(plane_ranks_.size()); }
  const std::vector<int>& plane_ranks() const noexcept { return plane_ranks_; }
  std::vector<int> plane_ranks(std::span<const int> ranks) const;
  /// From 0 to size() - 1.
  std::vector<int> ranks() const;
  /// Both lists are ascending.
  std::vector<int> others_than(std::span<const int> ranks) const;
  /// What users see.
  const std::vector<int>& world_ranks() const noexcept { return world_ranks_; }
  /// Negative if that plane rank is no member.
  int rank_of(int plane_rank) const noexcept;
  const Member& member(int rank) const noexcept { return plane_->world().members[plane_ranks_[rank]]; }
  std::uint64_t id() const noexcept { return id_; }
  const std::string& label() const noexcept { return label_; }
  const std::shared_ptr<ControlPlane>& plane() const noexcept { return plane_; }
  Cores cores() const noexcept { return cores_; }
  StatusSlot& status() noexcept { return slot_; }
  /// For the thread that runs the collectives.
  Traffic& traffic() noexcept { return traffic_; }
  Opinions opinions() const noexcept { return {plane_->world().members, plane_ranks_}; }

  bool failed() const noexcept { return failed_.load(std::memory_order_acquire); }
  /// Fails the team on every member, from any thread. Only the first failure counts.
  void fail(const Failure& failure) noexcept { fail(failure, true); }
  std::optional<Failure> failure();
  /// Whether the application has been thrown the team's error.
  std::atomic<bool> failure_reported{false};
  /// Whether the failure released a stream, which looks to the application as if its calls had finished.
  std::atomic<bool> failure_hidden{false};
  /// A failure that is this rank's own doing.
  Failure own_failure(ErrorCode code, std::string_view what) const;
  /// A failed team's error, for throwing: it becomes this rank's last_error. The first call words it, and
  /// later ones get the same.
  Error error(const Signature& call);
  /// Whether error() has given this message.
  bool has_thrown(std::string_view message);
  /// Words a failure as this rank's error in `call`.
  Error make_error(const Failure& failure, const Signature& call) const;
  /// The failure, if a member that has left or died means that `call` cannot finish. An empty `awaited`
  /// stands for all members in a collective, and for none elsewhere. A call that is `on_stream` may have
  /// finished on a dead member's GPU before that member could say so.
  std::optional<Failure> find_fatal_departure(const Signature& call, std::span<const int> awaited,
                                              TimePoint idle_since, bool on_stream = false);
  /// The same for a collective that nobody has made yet.
  std::optional<Failure> find_any_departure();

  /// Notes that a connection ended while more was needed from it, so that find_fatal_departure() need not
  /// allow for what that rank may have sent.
  void note_broken_link(int rank);

  // Mail that one of these carries between two members arrives in order.

  /// Over a link between the two, which it opens if need be. Only members of one host can pass `fd`.
  void send(int to, std::uint64_t topic, std::string_view body = {}, int fd = -1);
  /// These open no link. They leave out this rank.
  void multicast(std::span<const int> to, std::uint64_t topic, std::string_view body = {});
  void broadcast(std::uint64_t topic, std::string_view body = {});
  /// See Overlay::reply().
  void reply(int to, std::uint64_t topic);
  void reply_surely(int to, std::uint64_t topic, std::string_view body);
  /// Whether send() has a link to that member already.
  bool is_linked(int rank);
  Message receive(int from, std::uint64_t topic, Watch& watch);
  Mailbox& mailbox() noexcept { return mailbox_; }

  /// Whether a member has left or died.
  bool has_departed(int rank) { return departure_of(rank).has_value(); }
  /// Whether it has said that it left.
  bool has_left(int rank);
  /// Whether it counts as departed only because it could not be reached.
  bool is_presumed_dead(int rank);
  /// Whether it has left, or is known to be dead and not merely cut off.
  bool has_certainly_gone(int rank) { return has_left(rank) || plane_->last_will_of(plane_ranks_[rank]); }

  /// Has `wake` called when the team fails, or a member goes or nudges this one. It runs with locks held, so
  /// it must only wake someone.
  Subscription subscribe(std::function<void()> wake);
  /// It does nothing without a link to that member.
  void nudge(int to);

 private:
  friend class ControlPlane;

  struct Departure {
    TimePoint when;
    bool orderly;
    std::optional<std::uint64_t> completed;
  };

  void deliver(int plane_rank, Message message);
  void fail(const Failure& failure, bool is_news) noexcept;
  void alert();
  std::optional<Departure> departure_of(int rank);
  bool has_broken_link(int rank);
  Failure blame(std::span<const std::pair<int, Departure>> departed);

  std::shared_ptr<ControlPlane> plane_;
  std::uint64_t id_;
  std::string label_;
  std::vector<int> plane_ranks_;
  std::vector<int> world_ranks_;
  int rank_;
  Cores cores_;
  StatusSlot slot_{nullptr, nullptr, 0};
  Traffic traffic_;
  Mailbox mailbox_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> anyone_left_{false};
  std::atomic<TimePoint> last_survey_{};

  std::mutex mutex_;
  std::optional<Failure> failure_;
  std::optional<Error> error_;
  std::unordered_map<int, Departure> left_;
  std::unordered_set<int> broken_links_;
  std::list<std::function<void()>> hooks_;
};

}  // namespace collectives::detail
