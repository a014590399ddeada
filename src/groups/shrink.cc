// The survivors call the roll over the control plane, and the store picks one list of members. They form
// that group, and the store again picks whether the attempt counts. Each pick is one set-if-absent, so
// no two ranks can ever act on different ones, whoever dies and whenever.
#include <fmt/core.h>

#include <map>
#include <numeric>
#include <set>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "bootstrap/store/client.h"
#include "control/overlay.h"
#include "groups/child.h"

namespace collectives {
namespace detail {
namespace {

constexpr Signature shrink_call{.kind = OpKind::shrink};

struct Survivor {
  std::int64_t rank;  // of the parent
  std::uint64_t completed_calls;
  std::uint64_t completed_device_calls;
};

class Shrink {
 public:
  explicit Shrink(GroupPair parent)
      : parent_(std::move(parent)), team_(parent_.cpu->team()), timeout_(parent_.cpu->settings().timeout) {}

  GroupPair run() {
    fail_parent();
    settle(*parent_.cpu);
    settle(*parent_.device);
    std::vector<int> candidates(static_cast<std::size_t>(team_.size()));
    std::iota(candidates.begin(), candidates.end(), 0);
    for (;; ++attempt_) {
      const auto survivors = WireReader(call_roll(candidates)).get<std::vector<Survivor>>();
      candidates.clear();
      for (const Survivor& survivor : survivors) {
        if (survivor.rank < 0 || survivor.rank >= team_.size())
          throw_error(ErrorCode::system, "the list of survivors is malformed");
        candidates.push_back(static_cast<int>(survivor.rank));
      }
      if (std::ranges::count(candidates, team_.rank()) == 0) {
        throw team_.make_error(
            team_.own_failure(ErrorCode::aborted, why_left_out() + ": the others went on without it"),
            shrink_call);
      }
      GroupPair child = try_to_form(candidates);
      // A rank that has formed its part keeps it until the decision, since another may have heard from all.
      const bool all_formed = child.cpu && all_confirm("formed", candidates);
      if (decide("outcome", all_formed ? "formed" : "failed", candidates) == "formed") {
        child.cpu->shrink_report = report(survivors);
        return child;
      }
      if (fatal_) throw Error(*fatal_);
      suspect_the_silent();
    }
  }

 private:
  /// Releases the ranks that are still in a call, with the real cause if this rank knows it.
  void fail_parent() {
    std::optional<Failure> cause = team_.failure();
    if (!cause) cause = parent_.device->team().failure();
    if (cause) note_suspects(*cause);
    // The failure may have been in a subgroup.
    for (const int world_rank : team_.world_ranks()) {
      const auto last_error = team_.plane()->last_error_of(world_rank);
      if (last_error && note_suspects(*last_error) && !cause) cause = last_error;
    }
    // A call that nobody has made finds all who have gone.
    if (!cause) cause = team_.find_fatal_departure({.sequence = UINT64_MAX, .kind = OpKind::barrier}, {}, {});
    cause_ = cause.value_or(team_.own_failure(ErrorCode::aborted, "called shrink()"));
    team_.fail(cause_);
    parent_.device->team().fail(cause_);
    team_.failure_reported = parent_.device->team().failure_reported = true;
    team_.plane()->set_last_error(cause_);
  }

  std::string why_left_out() const {
    const ControlPlane& plane = *team_.plane();
    const auto ends_here = [&](const auto& link) {
      return plane.is_local(link.first) || plane.is_local(link.second);
    };
    return std::ranges::any_of(broken_links(), ends_here) ? "is on a host that has a broken link"
                                                          : "came too late";
  }

  /// Only those that the members' present errors name. An earlier one may have been mended long ago.
  std::set<Overlay::RankPair> broken_links() const {
    std::set<Overlay::RankPair> links = team_.plane()->overlay().broken_links();
    if (links.empty()) return links;
    std::set<int> blamed(cause_.culprits.begin(), cause_.culprits.end());
    for (const int world_rank : team_.world_ranks()) {
      if (const auto error = team_.plane()->last_error_of(world_rank))
        blamed.insert(error->culprits.begin(), error->culprits.end());
    }
    std::erase_if(links, [&](const auto& link) {
      return !blamed.contains(link.first) || !blamed.contains(link.second);
    });
    return links;
  }

  /// Returns whether the failure is that members went missing.
  bool note_suspects(const Failure& failure) {
    const std::size_t before = suspects_.size();
    for (const int culprit : failure.culprits) {
      if (failure.is_absence() && team_.rank_of(culprit) >= 0) suspects_.push_back(team_.rank_of(culprit));
    }
    return suspects_.size() != before;
  }

  /// The ranks leave a failed attempt at different moments, so its errors may name one that had merely
  /// moved on. All that are left have answered a roll call, and will again if they are running.
  void suspect_the_silent() {
    const std::vector<Sighting> sightings = team_.plane()->survey();
    suspects_.clear();
    for (int rank = 0; rank < team_.size(); ++rank) {
      if (sightings[team_.world_ranks()[rank]].state != Sighting::State::answered) suspects_.push_back(rank);
    }
  }

  /// Waits for a queued call that is under way, which must not finish after this rank has sent its counts.
  static void settle(Group& failed) {
    try {
      failed.catch_up();
    } catch (const Error&) {
      return;  // the task is busy outside the library, and any call that it makes will be turned away
    }
  }

  /// Each rank asks the store after each nap, so the naps grow with their number.
  Milliseconds nap() const { return Milliseconds(20 + team_.size()); }

  std::uint64_t topic(std::string_view step) const { return hash_text(step, mix(team_.id(), attempt_)); }
  std::string key(std::string_view step) const { return fmt::format("shrink/{:x}", topic(step)); }

  /// Sends `body` to `ranks`, and collects what they send. It stops waiting for a rank that has gone, for
  /// a suspect after a moment, for any other at the deadline, and for all once `moot` says so.
  template <class Moot>
  std::map<int, std::string> swap(std::string_view step, const std::string& body, std::vector<int> ranks,
                                  Moot moot) {
    std::map<int, std::string> heard = {{team_.rank(), body}};
    std::erase(ranks, team_.rank());
    team_.multicast(ranks, topic(step), body);
    const TimePoint deadline = deadline_after(timeout_);
    const TimePoint suspects_deadline = std::min(deadline, deadline_after(std::chrono::seconds(1)));
    TimePoint look_around = deadline_after(ControlPlane::patience / 2);
    for (Milliseconds wait(0); !ranks.empty();) {
      if (auto mail = team_.mailbox().try_receive(ranks, topic(step), deadline_after(wait))) {
        std::erase(ranks, mail->first);
        std::erase(suspects_, mail->first);
        heard.emplace(mail->first, std::move(mail->second.body));
        continue;
      }
      // The first look takes no time, and only strikes off the ranks that have gone.
      if (std::exchange(wait, nap()) == nap() && moot()) break;
      // A rank that waits for this one in another group would never hear that it is to come.
      if (step == "roll" && Clock::now() >= look_around && team_.plane()->is_turn_to_survey(look_around)) {
        team_.plane()->release_waiters(team_.plane()->survey(), cause_);
        look_around = deadline_after(ControlPlane::patience);
        continue;
      }
      std::erase_if(ranks, [&](int rank) {
        const bool suspect = std::ranges::count(suspects_, rank) != 0;
        return team_.has_departed(rank) || Clock::now() >= (suspect ? suspects_deadline : deadline);
      });
    }
    return heard;
  }

  std::string call_roll(const std::vector<int>& candidates) {
    const Survivor me{team_.rank(), team_.status().completed(), parent_.device->team().status().completed()};
    std::vector<Survivor> present;
    for (const auto& [rank, body] :
         swap("roll", encode(me), candidates, [this] { return is_decided("members"); })) {
      present.push_back(WireReader(body).get<Survivor>());
      present.back().rank = rank;
    }
    leave_out_broken_links(present);
    return decide("members", encode(present), candidates);
  }

  /// A link that is broken for two ranks is broken for their hosts. The host with the most such links goes
  /// first, then the one with fewer ranks here, then the later one. Inside a host the higher rank goes.
  void leave_out_broken_links(std::vector<Survivor>& present) const {
    const std::vector<Member>& members = team_.plane()->world().members;
    const auto host_of = [&](const Survivor& survivor) {
      return team_.member(static_cast<int>(survivor.rank)).host;
    };
    const auto ranks_on = [&](int host) { return std::ranges::count(present, host, host_of); };
    std::set<std::pair<int, int>> links;
    for (const auto& [one, other] : broken_links()) {
      if (members[one].host != members[other].host) {
        links.insert(std::minmax(members[one].host, members[other].host));
      } else if (std::ranges::count(present, team_.rank_of(one), &Survivor::rank) != 0) {
        std::erase_if(present, [rank = team_.rank_of(other)](const Survivor& survivor) {
          return survivor.rank == rank;
        });
      }
    }
    while (true) {
      std::map<int, int> counts;
      for (const auto& [one, other] : links) {
        if (ranks_on(one) != 0 && ranks_on(other) != 0) ++counts[one], ++counts[other];
      }
      if (counts.empty()) return;
      const int worst = std::ranges::max_element(counts, {}, [&](const auto& count) {
                          return std::tuple(count.second, -ranks_on(count.first), count.first);
                        })->first;
      std::erase_if(present, [&](const Survivor& survivor) { return host_of(survivor) == worst; });
    }
  }

  bool all_confirm(std::string_view step, const std::vector<int>& members) {
    return swap(step, {}, members, [this] { return is_decided("outcome"); }).size() == members.size();
  }

  /// Empty if it did not work out.
  GroupPair try_to_form(const std::vector<int>& members) {
    GroupPair child = GroupPair::make(team_.plane(), topic("group"), world_ranks_of(team_, members),
                                      parent_.cpu->settings());
    // No member may write to the child before all have registered it.
    if (!all_confirm("ready", members)) return {};
    try {
      child.connect();
    } catch (const Error& error) {
      // Only the loss of a rank is helped by another attempt.
      if (error.code() != ErrorCode::peer_lost && error.code() != ErrorCode::timeout) fatal_ = error;
      return {};
    }
    return child;
  }

  /// A failure of the store shows when it is needed, in decide().
  bool is_decided(std::string_view step) const {
    try {
      return team_.plane()->world().store->get(key(step), Clock::now()).has_value();
    } catch (const Error&) {
      return true;
    }
  }

  /// The first proposal that reached the store. Ranks pass it on, since the store's host may learn it
  /// first, finish, and exit.
  std::string decide(std::string_view step, const std::string& proposal, const std::vector<int>& ranks) {
    const std::shared_ptr<StoreClient>& store = team_.plane()->world().store;
    if (!store) return proposal;  // a world of one
    std::string decision;
    try {
      decision =
          store->set_if_absent(key(step), proposal, deadline_after(std::min(timeout_, store_patience)));
    } catch (const Error& error) {
      auto mail = team_.mailbox().try_receive(ranks, topic(step), deadline_after(ControlPlane::patience));
      if (!mail) {
        throw team_.make_error(
            {.code = ErrorCode::unavailable,
             .cause = fmt::format("only the job's store can decide who is left, and it is lost: {}. "
                                  "`collectives run --keep-going` keeps it up whichever rank dies.",
                                  error.what())},
            shrink_call);
      }
      decision = std::move(mail->second.body);
    }
    // The list of members is long, and whoever misses it while the store runs can still ask for it.
    const bool passes_on = step == "outcome" || team_.plane()->world().server;
    if (passes_on && !team_.mailbox().try_receive(ranks, topic(step), {}))
      team_.multicast(ranks, topic(step), decision);
    return decision;
  }

  ShrinkReport report(const std::vector<Survivor>& survivors) const {
    ShrinkReport report{team_.world_ranks(), {}, {}};
    for (const Survivor& survivor : survivors) {
      std::erase(report.lost_ranks, team_.world_ranks()[survivor.rank]);
      report.completed_calls.push_back(survivor.completed_calls);
      report.completed_device_calls.push_back(survivor.completed_device_calls);
    }
    std::ranges::sort(report.lost_ranks);
    return report;
  }

  static constexpr Milliseconds store_patience = std::chrono::seconds(30);

  GroupPair parent_;
  Team& team_;
  Milliseconds timeout_;
  std::uint64_t attempt_ = 0;
  Failure cause_;
  std::vector<int> suspects_;
  std::optional<Error> fatal_;
};

}  // namespace
}  // namespace detail

GroupCoordinator GroupCoordinator::shrink() {
  const detail::GroupPair parent = detail::Access::groups_of(*this);
  parent.cpu->refuse_if_forked();
  if (std::exchange(parent.cpu->was_shrunk, true)) {
    detail::throw_invalid("shrink() was already called on {}; after another failure, call it on its result",
                          parent.cpu->team().label());
  }
  return detail::Access::coordinator(detail::Shrink(parent).run());
}

}  // namespace collectives
