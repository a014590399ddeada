// What every member does in a ballot, and how one finds that it is to lead.
#include "control/consensus.h"

#include "base/hash.h"
#include "base/wire.h"
#include "control/overlay.h"

namespace collectives::detail {

std::string Consensus::Letter::pack() const { return encode(kind, ballot, step, body); }

Consensus::Consensus(Team& team)
    : team_(team),
      voter_(team),
      everyone_(team.ranks()),
      grace_(1000 + 10 * team.size()),
      nap_(10 + team.size() / 4) {}

std::uint64_t Consensus::topic() const noexcept {
  return hash_text("consensus", mix(team_.id(), decisions_));
}

std::uint64_t Consensus::ballot_id() const noexcept { return hash_text(encode(promised_), topic()); }

Consensus::Outcome Consensus::decide(Party& party, Terms terms) {
  party_ = &party;
  terms_ = std::move(terms);
  start_ = last_heard_ = Clock::now();
  lost_leaders_.clear();
  outcome_ = {};
  leader_ = nobody;
  // What this rank has answered in an earlier call no longer holds.
  if (promised_.round != 0) promised_ = {promised_.round, nobody};
  roster_.clear();
  former_roster_.clear();
  while (!is_over()) {
    if (leader_ != team_.rank()) follow();
    try {
      if (!is_over()) lead();
    } catch (const Abandoned&) {
      continue;
    }
  }
  if (outcome_.value) conclude();
  return std::exchange(outcome_, {});
}

void Consensus::conclude() {
  voter_.note_decision(deciders_);
  const std::string letter =
      Letter{.kind = Kind::decision, .body = encode(deciders_, *outcome_.value)}.pack();
  // A flood has been passed on already. Inside a host the leader may have died before it had told everyone.
  if (leader_ == team_.rank() || team_.plane()->overlay().are_local(team_.plane_ranks()))
    team_.broadcast(topic(), letter);
  answer_to_latecomers_ = team_.mailbox().answer_outsiders(topic(), {}, letter);
  ++decisions_;
  promised_ = accepted_in_ = {};
  accepted_.clear();
}

std::vector<int> Consensus::read_ranks(WireReader& reader) const {
  auto ranks = reader.get<std::vector<int>>();
  if (!std::ranges::includes(everyone_, ranks) || !std::ranges::is_sorted(ranks))
    throw_error(ErrorCode::system, "a list of ranks is malformed");
  return ranks;
}

void Consensus::read_mail(Milliseconds wait) {
  while (const auto mail =
             team_.mailbox().try_receive(everyone_, topic(), deadline_after(std::exchange(wait, {})))) {
    WireReader reader(mail->second.body);
    take(mail->first,
         {reader.get<Kind>(), reader.get<Ballot>(), reader.get<std::uint32_t>(), reader.get<std::string>()});
  }
}

void Consensus::promise(Ballot ballot) {
  promised_ = ballot;
  leader_ = everyone_.at(ballot.leader);
  last_heard_ = Clock::now();
  steps_taken_ = 0;
  if (!roster_.empty()) former_roster_ = std::exchange(roster_, {});
  given_up_.clear();
  for (const int rank : everyone_) {
    if (team_.is_presumed_dead(rank)) given_up_.insert(rank);
  }
  terms_.suspects.insert(given_up_.begin(), given_up_.end());
  next_step_.reset();
  last_letter_.clear();
  answers_.clear();
  has_failed_ = has_latecomer_ = false;
}

void Consensus::take(int from, Letter letter) {
  if (letter.kind == Kind::decision) {
    WireReader reader(letter.body);
    deciders_ = read_ranks(reader);
    outcome_.value = reader.get<std::string>();
    return;
  }
  if (letter.kind == Kind::outbid) {
    if (leader_ == team_.rank() && letter.ballot > promised_) has_failed_ = true;
    highest_round_ = std::max(highest_round_, letter.ballot.round);
    return;
  }
  if (letter.ballot > promised_) promise(letter.ballot);
  if (letter.ballot < promised_) {
    if (letter.kind == Kind::roll) team_.reply_surely(from, topic(), Letter{Kind::outbid, promised_}.pack());
    return;
  }
  if (leader_ == team_.rank()) {
    if (is_lost(from)) {
      has_failed_ |= roster_.empty() && team_.is_presumed_dead(from);  // the next ballot counts it
      return;
    }
    has_failed_ |= letter.kind == Kind::failed;
    has_latecomer_ |= !roster_.empty() && !std::ranges::binary_search(roster_, from);
    if (letter.kind == Kind::done && letter.step + 1 == steps_taken_) answers_[from] = std::move(letter.body);
    return;
  }
  if (from != promised_.leader || letter.kind > Kind::no_quorum) return;
  // A leader that was given up counts on this rank if it has answered the roll.
  leader_ = from;
  last_heard_ = Clock::now();
  if (letter.kind == Kind::no_quorum) {
    WireReader reader(letter.body);
    const bool was_counted = std::ranges::binary_search(read_ranks(reader), team_.rank());
    std::vector<int> absent = read_ranks(reader);
    if (was_counted && !hears_any_of(read_ranks(reader))) outcome_.absent = std::move(absent);
    lost_leaders_.insert(std::exchange(leader_, nobody));
  } else if (letter.step == steps_taken_) {
    next_step_ = std::move(letter);
  } else if (letter.step + 1 == steps_taken_) {
    team_.reply_surely(leader_, topic(), last_letter_);
  }
}

// Links recover from a partition one by one, so a leader's minority need not be this rank's.
bool Consensus::hears_any_of(const std::vector<int>& ranks) {
  if (ranks.empty() || team_.plane()->is_large() || team_.plane()->is_local(team_.plane_ranks()[leader_]))
    return false;
  const std::vector<Sighting> sightings = team_.plane()->survey();
  return std::ranges::any_of(team_.plane_ranks(ranks),
                             [&](int rank) { return sightings[rank].state == Sighting::State::answered; });
}

Consensus::Letter Consensus::take_step(const Letter& step) {
  std::optional<std::string> answer = std::string();
  if (step.kind == Kind::roll) {
    answer = encode(accepted_in_, accepted_, party_->answer_roll());
  } else if (step.kind == Kind::roster) {
    voter_.join_quorum(roster_);
  } else if (step.kind == Kind::accept) {
    accepted_in_ = step.ballot;
    accepted_ = step.body;
  } else {
    if (std::exchange(accepted_in_, step.ballot) != step.ballot) party_->start_afresh();
    accepted_.clear();
    answer = party_->carry_out(step.body);
  }
  return {answer ? Kind::done : Kind::failed, step.ballot, step.step, std::move(answer).value_or("")};
}

// A rank that was taken for dead and is heard again keeps its vote, although the party may be unable to work
// with it. Otherwise each side of a healed partition would outbid the other's ballots and finish none.
bool Consensus::is_lost(int rank) {
  return team_.has_departed(rank) && !(given_up_.contains(rank) && team_.is_presumed_dead(rank));
}

bool Consensus::is_called_off() {
  read_mail({});
  return outcome_.value || roster_.empty() || has_failed_ ||
         std::ranges::any_of(roster_, [this](int rank) { return is_lost(rank); });
}

void Consensus::follow() {
  const auto answer = [this](const Letter& letter) {
    last_letter_ = letter.pack();
    last_sent_ = Clock::now();
    team_.reply_surely(leader_, topic(), last_letter_);
  };
  for (Milliseconds wait(0);; wait = next_step_ ? Milliseconds(0) : nap_) {
    read_mail(wait);
    if (is_over()) return;
    if (const auto step = std::exchange(next_step_, {});
        step && step->step == steps_taken_ && leader_ != nobody) {
      if (step->kind == Kind::roster) {
        WireReader reader(step->body);
        std::vector<int> roster = read_ranks(reader);
        if (!std::ranges::binary_search(roster, team_.rank())) continue;
        roster_ = std::move(roster);
        for (const int rank : roster_) terms_.suspects.erase(rank);
      }
      const Letter letter = take_step(*step);
      if (promised_ != step->ballot || leader_ == nobody) continue;
      ++steps_taken_;
      answer(letter);
      continue;
    }
    if (leader_ != nobody && is_leader_lost()) {
      if (roster_.empty()) terms_.suspects.insert(leader_);
      lost_leaders_.insert(std::exchange(leader_, nobody));
      last_heard_ = Clock::now();
    }
    if (leader_ == nobody) {
      if (is_turn_to_lead()) return;
    } else if (auto revised =
                   accepted_in_ == promised_ && accepted_.empty() ? party_->revise_answer() : std::nullopt) {
      answer({Kind::done, promised_, steps_taken_ - 1, std::move(*revised)});
    } else if (!last_letter_.empty() && Clock::now() >= std::max(last_heard_, last_sent_) + grace_) {
      // A leader whose decision has been lost on the way answers this with another copy.
      last_sent_ = Clock::now();
      team_.reply_surely(leader_, topic(), last_letter_);
    }
    if (roster_.empty() || leader_ == nobody) party_->fetch_others();
  }
}

bool Consensus::is_leader_lost() {
  if (team_.has_certainly_gone(leader_)) return true;
  // One that this rank has merely lost its link to is still heard by way of the others. A call of the roll
  // proves nothing, since it may be older than the leader's death.
  if (roster_.empty() ? team_.has_departed(leader_) : is_lost(leader_))
    return Clock::now() >= last_heard_ + grace_ / 2;
  const bool is_suspect = roster_.empty() && terms_.suspects.contains(leader_);
  return Clock::now() >= deadline_after(is_suspect ? Milliseconds(0) : terms_.timeout, last_heard_) + grace_;
}

bool Consensus::is_turn_to_lead() {
  const TimePoint now = Clock::now();
  if (now >= std::max(deadline_after(terms_.timeout, start_), last_heard_ + grace_ / 2)) return true;
  return std::ranges::all_of(std::span(everyone_).first(team_.rank()), [&](int rank) {
    return lost_leaders_.contains(rank) || team_.has_departed(rank) ||
           (terms_.suspects.contains(rank) && now >= start_ + suspects_time);
  });
}

}  // namespace collectives::detail
