// How a group gets its successor, in shrink(), repair() or grow().
//
// The members first form a candidate, with any newcomers, and then decide by a Consensus that it counts. A
// member that has given the chosen one up by then is lost to it like any other, and its first call says so.
#pragma once

#include "bootstrap/lobby.h"
#include "control/consensus.h"
#include "groups/successor.h"

namespace collectives::detail {

/// What the members decide.
struct Verdict {
  enum class Kind : std::uint32_t {
    successor,     ///< The candidate `id` counts. `failure` names any broken links.
    nobody_joins,  ///< grow() leaves the group as it is.
    group_failed,  ///< grow() fails with the group's `failure`. The others try again.
    too_few,       ///< repair() fails with `failure`. The others try again.
    error,         ///< All fail with `failure`.
  };

  static Verdict unpack(std::string_view bytes, int plane_size);
  std::string pack() const;

  Kind kind = Kind::successor;
  std::uint64_t id = 0;
  Failure failure{};
};

/// What a member must remember from one call to the next, since a verdict may be reached without it.
struct Succession {
  explicit Succession(Team& team) : consensus(team) {}

  Consensus consensus;
  /// The last candidate that this rank has formed.
  std::uint64_t candidate_id = 0;
  GroupPair candidate;
  /// If that has a control plane of its own.
  std::optional<Welcome> welcome;
};

/// One rank's part in one verdict. Ranks here are the old group's.
class SuccessionParty final : public Consensus::Party {
 public:
  /// `intent` is the call that this rank is in.
  SuccessionParty(GroupPair old, OpKind intent);

 private:
  enum class Order : std::uint32_t {
    seek,     ///< survivors -> the rank's identity, and the newcomers that it has found
    prepare,  ///< survivors, a Welcome, any Invitation, and who invites whom. Nobody may write to the
              ///< candidate yet.
    connect,
  };

  // succession_member.cc
  std::string answer_roll() override;
  void start_afresh() override;
  std::optional<std::string> carry_out(std::string_view order) override;
  std::optional<std::string> revise_answer() override;
  void fetch_others() override;
  std::string seek(const std::vector<int>& survivors);
  std::vector<std::string> look(Milliseconds patience);
  void report_left_out(const std::vector<int>& vacant) const;
  void prepare(WireReader& order);
  void connect();
  void note_failed_links(const Error& error);
  void note_problem(const Error& error);

  // succession_leader.cc
  std::string propose(const Consensus::Answers& roll) override;
  Verdict choose(const Consensus::Answers& roll);
  std::optional<Verdict> find_disagreement(const std::map<int, OpKind>& intents);
  std::vector<Newcomer> find_newcomers(std::vector<Survivor>& survivors);
  Verdict too_few(const std::vector<Survivor>& survivors, std::size_t found) const;

  GroupPair old_;
  Team& team_;
  Succession& succession_;
  Consensus& consensus_;
  OpKind intent_;
  TimePoint next_look_around_ = deadline_after(ControlPlane::patience / 2);
  bool has_probed_ = false;
  /// Why the last candidate could not be formed. Unless it is an absence, another would fail too.
  Failure problem_{.code = ErrorCode::timeout};
  /// By rank: in how many candidates this one could not reach it.
  std::map<int, int> failed_links_;

  // Of one candidate.
  std::optional<Lobby::Search> search_;
  Identity self_;
  Listeners listeners_;
  std::vector<std::string> found_;
  std::string invitation_;
  std::vector<std::string> invited_;
  std::optional<Welcome> welcome_;
  ShrinkReport report_;
  bool is_in_candidate_ = false;
  std::uint64_t candidate_id_ = 0;
  GroupPair candidate_;

  // The leader's.
  std::optional<TimePoint> newcomers_deadline_;
  int attempts_ = 0;
  int late_attempts_ = 0;
};

/// Whether this rank is the one of `ranks` that looks for newcomers on its host.
bool keeps_the_door(const Team& team, std::span<const int> ranks);

}  // namespace collectives::detail
