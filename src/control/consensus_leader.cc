// What the leader of a ballot does.
#include "base/text.h"
#include "base/wire.h"
#include "control/consensus.h"

namespace collectives::detail {
namespace {

/// How long a minority waits for voters that do not answer at all, in case the network or they recover.
constexpr Milliseconds minority_patience = std::chrono::seconds(3);
/// However short the timeout, a member may spend this long on surveys and the store without reading its mail.
constexpr Milliseconds longest_step = std::chrono::seconds(5);

}  // namespace

void Consensus::lead() {
  promise({std::max(promised_.round, highest_round_) + 1, team_.rank()});
  begin_step(Kind::roll, {});
  await_roll();
  if (!find_quorum()) return;
  await_those_on_their_way();  // a quorum stays one when it grows
  Answers roll = answers_;
  roster_ = present();
  for (const int rank : everyone_) {
    if (roll.contains(rank)) {
      terms_.suspects.erase(rank);
    } else {
      terms_.suspects.insert(rank);
    }
  }
  team_.plane()->logger().write(
      LogLevel::debug, fmt::format("leads ballot {} in {}, with its {}", promised_.round, team_.label(),
                                   format_ranks(roster_)));
  begin_step(Kind::roster, encode(roster_));
  finish_step();
  std::string value = take_last_accepted(roll);
  if (value.empty()) value = party_->propose(roll);
  begin_step(Kind::accept, value);
  finish_step();
  deciders_ = roster_;
  outcome_.value = std::move(value);
}

std::vector<int> Consensus::present() const {
  std::vector<int> ranks;
  for (const auto& [rank, answer] : answers_) ranks.push_back(rank);
  return ranks;
}

/// Leaves in `roll` what the parties have answered.
std::string Consensus::take_last_accepted(Answers& roll) {
  std::pair<Ballot, std::string> last;
  for (auto& [rank, answer] : roll) {
    WireReader reader(answer);
    // In one ballot, a value comes after the lack of one.
    last = std::max(last, {reader.get<Ballot>(), reader.get<std::string>()});
    answer = reader.get<std::string>();
  }
  return last.second;
}

void Consensus::begin_step(Kind kind, std::string body) {
  const Letter step{kind, promised_, steps_taken_++, std::move(body)};
  answers_.clear();
  last_letter_ = step.pack();
  last_sent_ = Clock::now();
  team_.broadcast(topic(), last_letter_);
  Letter own = take_step(step);
  if (promised_ != step.ballot) throw Abandoned();
  take(team_.rank(), std::move(own));
}

void Consensus::wait_for_mail() {
  const Ballot ballot = promised_;
  read_mail(nap_);
  if (outcome_.value || promised_ != ballot || has_failed_) throw Abandoned();
  // This shows the others that the leader is running, and makes up for answers that a relay has lost.
  if (Clock::now() < last_sent_ + grace_ / 3) return;
  last_sent_ = Clock::now();
  team_.broadcast(topic(), last_letter_);
}

void Consensus::await_roll() {
  const TimePoint begun = Clock::now();
  const auto is_former = [this](int rank) { return std::ranges::binary_search(former_roster_, rank); };
  const auto deadline_for = [&](int rank) {
    const TimePoint deadline = deadline_after(terms_.timeout, is_former(rank) ? begun : start_);
    // Whoever is waiting already has time to answer, however late the ballot has begun.
    return std::max(terms_.suspects.contains(rank) ? std::min(deadline, start_ + suspects_time) : deadline,
                    begun + grace_ / 2);
  };
  const auto is_awaited = [&](int rank) {
    return !answers_.contains(rank) && !is_lost(rank) && Clock::now() < deadline_for(rank);
  };
  for (bool must_survey = !former_roster_.empty(); std::ranges::any_of(everyone_, is_awaited);
       wait_for_mail()) {
    party_->fetch_others();
    if (Clock::now() < begun + grace_ / 2 || !std::exchange(must_survey, false)) continue;
    // The members of a failed ballot leave it at different moments, and all that are running will come again.
    const std::vector<Sighting> sightings = team_.plane()->survey();
    for (const int rank : former_roster_) {
      if (sightings[team_.plane_ranks()[rank]].state != Sighting::State::answered)
        terms_.suspects.insert(rank);
    }
  }
  if (std::ssize(answers_) < team_.size()) team_.plane()->check_reach();
}

// A rank that is running is on its way if it has met an error or was in the last ballot. It may be held up in
// another leader's ballot, as when this rank was the one that was cut off.
void Consensus::await_those_on_their_way() {
  std::vector<int> coming = everyone_;
  const auto has_come_or_gone = [this](int rank) { return answers_.contains(rank) || is_lost(rank); };
  const auto is_on_its_way = [this](int rank) {
    return std::ranges::binary_search(former_roster_, rank) ||
           (terms_.suspects.contains(rank) && team_.plane()->last_error_of(team_.plane_ranks()[rank]));
  };
  for (const TimePoint deadline = deadline_after(std::max(terms_.timeout, longest_step));
       Clock::now() < deadline;) {
    // Links that have timed out end just as a partition heals. The next ballot gives their ranks a moment.
    const auto is_newly_given_up = [this](int rank) { return is_lost(rank) && team_.is_presumed_dead(rank); };
    if (std::ranges::any_of(coming, is_newly_given_up)) throw Abandoned();
    std::erase_if(coming, [&](int rank) { return has_come_or_gone(rank) || !is_on_its_way(rank); });
    if (coming.empty()) return;
    // A survey alone has no patience with a rank that has long been silent.
    team_.plane()->probe();
    for (const TimePoint again = deadline_after(grace_ / 2); Clock::now() < again; wait_for_mail()) {
      if (std::ranges::all_of(coming, has_come_or_gone)) break;
    }
    if (std::ranges::all_of(coming, has_come_or_gone)) continue;
    const std::vector<Sighting> sightings = team_.plane()->survey();
    std::erase_if(coming, [&](int rank) {
      return sightings[team_.plane_ranks()[rank]].state != Sighting::State::answered && !is_lost(rank);
    });
  }
}

bool Consensus::find_quorum() {
  const TimePoint least_wait = deadline_after(std::min(terms_.timeout, minority_patience));
  while (true) {
    const std::vector<int> counted = present();
    Count count = count_votes(team_, counted, topic(), terms_.store_breaks_ties);
    if (count.is_quorum) return true;
    for (const TimePoint again = deadline_after(grace_ / 10); Clock::now() < again;) {
      party_->fetch_others();
      wait_for_mail();
    }
    if (Clock::now() < least_wait || present() != counted) continue;
    // A voter that is running may merely be late.
    const std::vector<Sighting> sightings = team_.plane()->survey();
    std::vector<int> silent = count.absent;
    std::erase_if(silent, [&](int rank) {
      return sightings[team_.plane_ranks()[rank]].state == Sighting::State::answered && !is_lost(rank);
    });
    if (Clock::now() < deadline_after(terms_.timeout, start_) && silent != count.absent) continue;
    std::erase_if(silent, [this](int rank) { return team_.has_left(rank); });
    wait_for_mail();
    if (present() != counted) continue;
    team_.broadcast(topic(),
                    Letter{Kind::no_quorum, promised_, 0, encode(counted, count.absent, silent)}.pack());
    outcome_.absent = std::move(count.absent);
    return false;
  }
}

void Consensus::finish_step() {
  TimePoint deadline = deadline_after(std::max(terms_.timeout, grace_));
  for (std::size_t heard = answers_.size(); !has_failed_; wait_for_mail()) {
    if (std::exchange(heard, answers_.size()) != answers_.size())
      deadline = deadline_after(std::max(terms_.timeout, grace_));
    std::vector<int> missing = roster_;
    std::erase_if(missing, [this](int rank) { return answers_.contains(rank); });
    if (missing.empty()) return;
    if (std::ranges::any_of(missing, [this](int rank) { return is_lost(rank); })) break;
    if (Clock::now() >= deadline) break;
  }
  throw Abandoned();
}

const Consensus::Answers& Consensus::ask(std::string order) {
  begin_step(Kind::order, std::move(order));
  finish_step();
  return answers_;
}

const Consensus::Answers& Consensus::ask_again() {
  wait_for_mail();
  if (is_called_off() || has_latecomer_) throw Abandoned();
  if (std::optional<std::string> revised = party_->revise_answer())
    answers_[team_.rank()] = std::move(*revised);
  return answers_;
}

}  // namespace collectives::detail
