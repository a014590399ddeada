// How the members of a team agree on one value, whoever dies or is cut off. It is Paxos over the quorums of
// quorum.h, and models/membership.pml checks it.
//
// The first member that is not missing leads a ballot. It calls the roll, and those that answer are the
// ballot's roster. All of them must then carry out each of its steps: joining the quorum, any orders that the
// leader needs for its proposal, and accepting that. If one fails or falls silent, a later ballot starts
// again, and proposes what its roster has last accepted, if anything.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/wire.h"
#include "control/quorum.h"

namespace collectives::detail {

/// A team has one, for all its decisions in turn. Ranks here are the team's.
class Consensus {
 public:
  using Answers = std::map<int, std::string>;

  /// What one rank brings to a decision.
  class Party {
   public:
    virtual ~Party() = default;

    virtual std::string answer_roll() = 0;
    /// On the leader, which may ask() first. The value is not empty. Let the exceptions of ask() pass.
    virtual std::string propose(const Answers& roll) = 0;
    /// No earlier proposal has been decided, and this rank is about to help with a new one.
    virtual void start_afresh() = 0;
    /// Nothing if it has failed.
    virtual std::optional<std::string> carry_out(std::string_view order) = 0;
    /// Called while the rank waits. A new answer to the last order, if it has one.
    virtual std::optional<std::string> revise_answer() = 0;
    /// Called while the rank waits for the others to come.
    virtual void fetch_others() = 0;
  };

  struct Terms {
    /// How long a member is waited for.
    Milliseconds timeout{};
    /// Those that get only a moment to come.
    std::set<int> suspects{};
    bool store_breaks_ties = false;
  };

  struct Outcome {
    std::optional<std::string> value;
    /// Without a value: the voters for want of which there is no quorum. The rank may try again.
    std::vector<int> absent;
  };

  explicit Consensus(Team& team);

  Outcome decide(Party& party, Terms terms);

  // For a Party.

  /// Has the whole roster carry out the order, this rank too.
  const Answers& ask(std::string order);
  /// Waits a moment for revised answers. It starts a new ballot if a member has come late.
  const Answers& ask_again();
  /// Whether the order that is being carried out has lost its point.
  bool is_called_off();
  bool is_leading() const noexcept { return leader_ == team_.rank(); }
  /// The same on all members, and new for every ballot.
  std::uint64_t ballot_id() const noexcept;

 private:
  struct Ballot {
    std::int32_t round = 0;
    std::int32_t leader = 0;

    /// Of two that start at once, the first member's wins.
    auto operator<=>(const Ballot& other) const {
      return std::pair(round, -leader) <=> std::pair(other.round, -other.leader);
    }
    bool operator==(const Ballot&) const = default;
  };
  enum class Kind : std::uint32_t {
    // From the leader. The first four are its steps.
    roll,
    roster,
    order,
    accept,
    no_quorum,
    // To the leader.
    done,
    failed,
    outbid,
    decision,
  };
  struct Letter {
    Kind kind = Kind::roll;
    Ballot ballot{};
    std::uint32_t step = 0;
    std::string body{};

    std::string pack() const;
  };
  /// Ends a ballot on its leader.
  struct Abandoned {};
  static constexpr int nobody = -1;
  static constexpr Milliseconds suspects_time = std::chrono::seconds(1);

  // consensus.cc: what every member does.
  void read_mail(Milliseconds wait);
  void take(int from, Letter letter);
  void promise(Ballot ballot);
  bool hears_any_of(const std::vector<int>& ranks);
  Letter take_step(const Letter& step);
  void follow();
  bool is_lost(int rank);
  bool is_leader_lost();
  bool is_turn_to_lead();
  bool is_over() const noexcept { return outcome_.value || !outcome_.absent.empty(); }
  void conclude();
  std::uint64_t topic() const noexcept;
  std::vector<int> read_ranks(WireReader& reader) const;

  // consensus_leader.cc
  void lead();
  void begin_step(Kind kind, std::string body);
  void finish_step();
  void wait_for_mail();
  void await_roll();
  bool find_quorum();
  void await_those_on_their_way();
  std::vector<int> present() const;
  static std::string take_last_accepted(Answers& roll);

  Team& team_;
  Voter voter_;
  std::vector<int> everyone_;
  /// How long a running member may take over a message, and how long one sleeps at most.
  Milliseconds grace_;
  Milliseconds nap_;
  std::uint64_t decisions_ = 0;
  Team::Subscription answer_to_latecomers_;

  // These last until there is a decision.
  Ballot promised_{};
  std::int32_t highest_round_ = 0;
  Ballot accepted_in_{};
  /// Empty if the roster of that ballot had accepted nothing before.
  std::string accepted_;

  // Of one call of decide().
  Party* party_ = nullptr;
  Terms terms_;
  TimePoint start_{};
  std::set<int> lost_leaders_;
  std::vector<int> former_roster_;
  Outcome outcome_;
  /// The roster that accepted the outcome's value.
  std::vector<int> deciders_;

  // Of the promised ballot.
  int leader_ = nobody;
  TimePoint last_heard_{};
  TimePoint last_sent_{};
  std::uint32_t steps_taken_ = 0;
  std::vector<int> roster_;
  /// Those that were presumed dead when this rank made its promise. Any that take part were only cut off.
  std::set<int> given_up_;
  std::optional<Letter> next_step_;
  std::string last_letter_;
  Answers answers_;
  bool has_failed_ = false;
  bool has_latecomer_ = false;
};

}  // namespace collectives::detail
