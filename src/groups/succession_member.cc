// What every member does towards a successor.
#include <numeric>

#include "base/wire.h"
#include "bootstrap/launcher_notice.h"
#include "groups/child.h"
#include "groups/succession.h"

namespace collectives::detail {

bool keeps_the_door(const Team& team, std::span<const int> ranks) {
  const auto first =
      std::ranges::find_if(ranks, [&](int rank) { return team.plane()->is_local(team.plane_ranks()[rank]); });
  return first != ranks.end() && *first == team.rank();
}

SuccessionParty::SuccessionParty(GroupPair old, OpKind intent)
    : old_(std::move(old)),
      team_(old_.cpu->team()),
      succession_(*old_.cpu->epoch.succession),
      consensus_(succession_.consensus),
      intent_(intent) {}

std::string SuccessionParty::answer_roll() {
  // The others may be waiting for this rank in a candidate that it will never finish.
  candidate_ = {};
  listeners_ = {};
  search_.reset();
  std::vector<int> given_up = team_.ranks();
  std::erase_if(given_up, [this](int rank) { return !team_.has_departed(rank); });
  std::vector<int> unreachable;
  for (const auto& [rank, failures] : failed_links_) {
    if (failures >= 2)
      unreachable.push_back(rank);  // once may be because the other had given that candidate up
  }
  return encode(intent_, given_up, unreachable, team_.status().completed(),
                old_.device->team().status().completed(), encode_failure(problem_));
}

void SuccessionParty::start_afresh() {
  succession_.candidate = {};
  welcome_.reset();
}

// A rank that waits for this one in another group would never hear that it is to come. Asking ahead keeps the
// survey from holding up the ballot.
void SuccessionParty::fetch_others() {
  ControlPlane& plane = *team_.plane();
  if (Clock::now() < next_look_around_ || !team_.failed()) return;
  if (has_probed_) {
    plane.release_waiters(plane.survey(), *team_.failure());
  } else if (plane.is_turn_to_survey(next_look_around_)) {
    plane.probe();
  } else {
    return;
  }
  has_probed_ = !has_probed_ || !plane.is_large();
  next_look_around_ = deadline_after(ControlPlane::patience);
}

std::optional<std::string> SuccessionParty::carry_out(std::string_view order) {
  WireReader reader(order);
  try {
    const auto kind = reader.get<Order>();
    if (kind == Order::seek) return seek(reader.get<std::vector<int>>());
    search_.reset();
    kind == Order::prepare ? prepare(reader) : connect();
    return std::string();
  } catch (const Error& error) {
    team_.plane()->logger().write(LogLevel::info,
                                  fmt::format("an attempt to form the next group failed: {}", error.what()));
    note_problem(error);
    candidate_ = {};
    return std::nullopt;
  }
}

/// What a candidate with newcomers finds out about links goes with its control plane.
void SuccessionParty::note_failed_links(const Error& error) {
  std::set<int> others;
  if (candidate_.cpu) {
    for (const auto& [one, other] : candidate_.cpu->team().plane()->overlay().broken_links()) {
      if (one == team_.rank() || other == team_.rank()) others.insert(one + other - team_.rank());
    }
  } else {
    for (const int culprit : failure_from(error, team_.plane()->world().members).culprits)
      others.insert(team_.rank_of(culprit));
  }
  for (const int rank : others) {
    if (rank >= 0 && rank < team_.size() && !team_.plane()->is_local(team_.plane_ranks()[rank]))
      ++failed_links_[rank];
  }
}

void SuccessionParty::note_problem(const Error& error) {
  if (welcome_) note_failed_links(error);
  const bool is_vague = error.code() == ErrorCode::peer_lost && error.culprits().empty();
  if (!problem_.is_absence() || (is_vague && !problem_.cause.empty())) return;
  problem_ = failure_from(error, team_.plane()->world().members);
  // An unfit newcomer goes away, and another may come.
  if (welcome_ && (error.culprits().empty() ? error.code() == ErrorCode::unavailable
                                            : error.culprits().back() >= welcome_->first_newcomer)) {
    problem_.code = ErrorCode::peer_lost;
  }
}

std::string SuccessionParty::seek(const std::vector<int>& survivors) {
  const std::vector<int> vacant = team_.others_than(survivors);
  search_ = {.on_own_host = keeps_the_door(team_, survivors), .at_home = consensus_.is_leading()};
  if (search_->at_home && !vacant.empty()) {
    search_->lost_ranks.resize(static_cast<std::size_t>(team_.plane()->world().job->facts.first_size));
    std::iota(search_->lost_ranks.begin(), search_->lost_ranks.end(), 0);
    for (const int rank : survivors) std::erase(search_->lost_ranks, team_.world_ranks()[rank]);
  }
  self_ = team_.plane()->world().job->self;
  listeners_ = Listeners(self_, true);
  found_ = look(Milliseconds(300));
  report_left_out(vacant);
  return encode(encode_identity(self_), found_);
}

std::vector<std::string> SuccessionParty::look(Milliseconds patience) {
  const Admission& world = team_.plane()->world();
  return Lobby::of(*world.job).look(world, *search_, patience);
}

std::optional<std::string> SuccessionParty::revise_answer() {
  if (!search_) return std::nullopt;
  std::vector<std::string> found = look(Milliseconds(2));
  if (found == found_) return std::nullopt;
  found_ = std::move(found);
  return encode(encode_identity(self_), found_);
}

/// A launcher would never learn by itself that a stopped or stuck rank needs replacing. One of another host
/// hears of it from the leader's.
void SuccessionParty::report_left_out(const std::vector<int>& vacant) const {
  for (const int rank : vacant) {
    const Notice notice{Notice::Kind::left_out, team_.member(rank).launcher_socket};
    if (notice.subject.empty() || team_.plane()->last_will_of(team_.plane_ranks()[rank])) continue;
    if (search_->on_own_host) tell_launcher(notice.subject, notice);
    if (search_->at_home) tell_launcher(self_.launcher_socket, notice);
  }
}

void SuccessionParty::prepare(WireReader& order) {
  candidate_id_ = consensus_.ballot_id();
  const auto survivors = order.get<std::vector<int>>();
  const Welcome welcome = Welcome::unpack(order.get<std::string>());
  invitation_ = order.get<std::string>();
  invited_.clear();
  while (!order.done()) {
    const int finder = order.get<int>();
    if (auto application = order.get<std::string>(); finder == team_.rank())
      invited_.push_back(std::move(application));
  }
  is_in_candidate_ = std::ranges::binary_search(survivors, team_.rank());
  report_ = welcome.report;
  if (!invitation_.empty()) {
    welcome_ = welcome;
  } else if (is_in_candidate_) {
    Settings settings = old_.cpu->settings();
    const auto is_at_store = [this](int rank) { return team_.member(rank).is_at_store; };
    if (old_.cpu->epoch.is_whole_job)
      settings.store_breaks_ties = std::ranges::any_of(survivors, is_at_store);
    candidate_ = GroupPair::make(team_.plane(), candidate_id_, team_.plane_ranks(survivors), settings);
    candidate_.cpu->epoch.is_whole_job = old_.cpu->epoch.is_whole_job;
  }
}

void SuccessionParty::connect() {
  const std::shared_ptr<Job>& job = team_.plane()->world().job;
  for (const std::string& application : invited_) {
    if (!Lobby::of(*job).invite(application, invitation_))
      throw_error(ErrorCode::peer_lost, "a newcomer went away before it was invited");
  }
  if (!is_in_candidate_) return;
  if (welcome_) {
    Admission admission =
        admit(job, Invitation::unpack(invitation_).membership, team_.rank(), std::move(listeners_));
    const LinkUpLimit limit{joining_time(admission), [this] { return consensus_.is_called_off(); }};
    candidate_ =
        open_world(std::make_shared<ControlPlane>(std::move(admission), limit), old_.cpu->settings());
    connect_with_newcomers(candidate_);
  } else {
    candidate_.connect();
  }
  candidate_.cpu->epoch.report = report_;
  succession_.candidate_id = candidate_id_;
  succession_.candidate = std::exchange(candidate_, {});
  succession_.welcome = welcome_;
}

}  // namespace collectives::detail
