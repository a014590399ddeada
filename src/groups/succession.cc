// The public calls that end an epoch, and what each makes of a verdict.
#include "groups/succession.h"

#include "base/errors.h"

namespace collectives {
namespace detail {
namespace {

/// One call of shrink(), repair() or grow().
class EpochEnd {
 public:
  EpochEnd(GroupPair old, OpKind intent)
      : old_(std::move(old)), team_(old_.cpu->team()), epoch_(old_.cpu->epoch), call_{.kind = intent} {
    old_.cpu->refuse_if_forked();
    if (intent != OpKind::shrink && !epoch_.is_whole_job) {
      throw_invalid(
          "{} was split from another, so it cannot take in newcomers. Call {} on the group that init() gave, "
          "or on its latest successor, and split the result again.",
          team_.label(), describe(call_));
    }
    if (epoch_.is_over) {
      throw_invalid("shrink(), repair() or grow() was already called on {}; call {} on its result",
                    team_.label(), describe(call_));
    }
    if (epoch_.is_ending.exchange(true))
      throw_invalid("another thread is in shrink(), repair() or grow() on {}", team_.label());
  }
  EpochEnd(const EpochEnd&) = delete;
  EpochEnd& operator=(const EpochEnd&) = delete;
  ~EpochEnd() { epoch_.is_ending = false; }

  GroupPair after_failure() {
    fail_old_group();
    settle(*old_.cpu);
    settle(*old_.device);
    return succeed();
  }

  GroupPair grow() {
    const Admission& world = team_.plane()->world();
    const Group::Turn turn(*old_.cpu, OpKind::grow, {},
                           old_.cpu->placement() != nullptr ? old_.device.get() : nullptr);
    const std::vector<int> everyone = team_.ranks();
    const Lobby::Search search{.on_own_host = keeps_the_door(team_, everyone), .at_home = team_.rank() == 0};
    std::array<std::uint8_t, 1> has_found{};
    try {
      has_found[0] = Lobby::of(*world.job).look(world, search, std::chrono::seconds(1)).empty() ? 0 : 1;
    } catch (const Error& error) {
      team_.fail(
          team_.own_failure(ErrorCode::system, fmt::format("cannot look for newcomers: {}", error.what())));
    }
    std::vector<std::uint8_t> all(everyone.size());
    old_.cpu->run({OpKind::grow, has_found, all}, {});
    call_.sequence = old_.cpu->sequence();
    return std::ranges::count(all, 1) == 0 ? old_ : succeed();
  }

 private:
  GroupPair succeed() {
    if (!epoch_.succession) epoch_.succession = std::make_shared<Succession>(team_);
    const Settings& settings = old_.cpu->settings();
    while (true) {
      SuccessionParty party(old_, call_.kind);
      const Consensus::Outcome outcome = epoch_.succession->consensus.decide(
          party, {settings.timeout, suspects_, settings.store_breaks_ties});
      if (!outcome.value) throw_no_majority(outcome.absent);
      const Verdict verdict = Verdict::unpack(*outcome.value, team_.plane()->size());
      const GroupPair candidate = std::exchange(epoch_.succession->candidate, {});
      const bool grows = call_.kind == OpKind::grow;
      switch (verdict.kind) {
        case Verdict::Kind::successor:
          return take_over(verdict.id == epoch_.succession->candidate_id ? candidate : GroupPair(),
                           verdict.failure);
        case Verdict::Kind::nobody_joins:
          if (grows) return old_;
          break;
        case Verdict::Kind::group_failed:
          if (grows) throw_failure(verdict.failure);
          note_suspects(verdict.failure);
          break;
        case Verdict::Kind::too_few:
          // The next call need not wait for those that are missing.
          team_.plane()->set_last_error(verdict.failure);
          if (call_.kind == OpKind::repair) throw team_.make_error(verdict.failure, call_);
          break;
        case Verdict::Kind::error:
          throw team_.make_error(verdict.failure, call_);
      }
    }
  }

  GroupPair take_over(GroupPair successor, const Failure& broken_links) {
    epoch_.is_over = true;
    if (!successor.cpu) {
      const bool has_broken_link = std::ranges::any_of(
          broken_links.culprits, [this](int end) { return team_.plane()->is_local(end); });
      const std::string why =
          has_broken_link
              ? "is on a host that has a broken link, so the others went on without it: " + broken_links.cause
              : "came too late: the others went on without it";
      const Failure failure = team_.own_failure(ErrorCode::aborted, why);
      fail_both(failure);
      throw team_.make_error(failure, call_);
    }
    if (const std::optional<Welcome>& welcome = epoch_.succession->welcome) {
      confirm_newcomers(successor, *welcome);
      const Admission& world = successor.cpu->team().plane()->world();
      Lobby::of(*world.job).announce(world);
    }
    return successor;
  }

  [[noreturn]] void throw_no_majority(const std::vector<int>& absent) {
    Failure failure{ErrorCode::unavailable, team_.plane_ranks(absent)};
    failure.cause = fmt::format(
        "this rank is in a minority, and cannot go on: {} did not come and may be running, stopped or cut "
        "off\nThey may have gone on by themselves. Once they are dead or can be reached, the call can be "
        "made "
        "again.",
        describe_ranks(team_.plane()->world().members, failure.culprits));
    if (call_.kind != OpKind::grow) throw team_.make_error(failure, call_);
    failure.code = ErrorCode::timeout;
    throw_failure(failure);
  }

  [[noreturn]] void throw_failure(const Failure& failure) {
    fail_both(failure);
    throw team_.error(call_);
  }

  void fail_both(const Failure& failure) {
    team_.fail(failure);
    old_.device->team().fail(failure);
    team_.failure_reported = old_.device->team().failure_reported = true;
  }

  /// Releases the ranks that are still in a call, with the real cause if this rank knows it.
  void fail_old_group() {
    std::optional<Failure> cause = team_.failure();
    if (!cause) cause = old_.device->team().failure();
    if (cause) note_suspects(*cause);
    // The failure may have been in a subgroup.
    for (const int plane_rank : team_.plane_ranks()) {
      const auto last_error = team_.plane()->last_error_of(plane_rank);
      if (last_error && note_suspects(*last_error) && !cause) cause = last_error;
    }
    if (!cause) cause = team_.find_any_departure();
    if (!cause) cause = team_.own_failure(ErrorCode::aborted, "called " + describe(call_));
    fail_both(*cause);
    team_.plane()->set_last_error(cause);
  }

  /// Returns whether the failure is that members went missing.
  bool note_suspects(const Failure& failure) {
    bool names_a_member = false;
    for (const int culprit : failure.culprits) {
      if (!failure.is_absence() || team_.rank_of(culprit) < 0) continue;
      suspects_.insert(team_.rank_of(culprit));
      names_a_member = true;
    }
    return names_a_member;
  }

  /// Waits for a queued call that is under way, which must not finish after this rank has sent its counts.
  static void settle(Group& failed) {
    try {
      failed.catch_up();
    } catch (const Error&) {
      return;  // the task is busy outside the library, and any call that it makes will be turned away
    }
  }

  GroupPair old_;
  Team& team_;
  Epoch& epoch_;
  Signature call_;
  std::set<int> suspects_;
};

}  // namespace
}  // namespace detail

GroupCoordinator GroupCoordinator::shrink() {
  using namespace detail;
  return Access::coordinator(EpochEnd(Access::groups_of(*this), OpKind::shrink).after_failure());
}

GroupCoordinator GroupCoordinator::repair() {
  using namespace detail;
  return Access::coordinator(EpochEnd(Access::groups_of(*this), OpKind::repair).after_failure());
}

GroupCoordinator GroupCoordinator::grow() {
  using namespace detail;
  return Access::coordinator(EpochEnd(Access::groups_of(*this), OpKind::grow).grow());
}

}  // namespace collectives
