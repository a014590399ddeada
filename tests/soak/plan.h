// A trial on nested groups, as data. All ranks follow one list of steps and skip those of groups that they
// are not in, so they cannot deadlock. They follow it to the end whatever fails, so it is known beforehand
// which groups must fail and which must go on working.
#pragma once

#include <algorithm>

#include "soak/call.h"
#include "soak/scenario.h"

namespace collectives::soak {

enum class Fault { kill, stop, mismatch, abort };
inline constexpr auto fault_names = std::to_array<std::string_view>({"kill", "stop", "mismatch", "abort"});

struct PlannedGroup {
  bool contains(int world_rank) const { return std::ranges::count(ranks, world_rank) != 0; }
  int size() const { return static_cast<int>(ranks.size()); }

  /// World ranks, and the same members as ranks of the parent.
  std::vector<int> ranks;
  std::vector<int> ranks_in_parent{};
  /// The step that makes it.
  int made_at = -1;
};

struct Step {
  enum class Action { call, async_call, split_group, new_group };

  Action action = Action::call;
  int group = 0;
  Call call{};
  /// The groups that it makes.
  std::vector<int> children{};
};

struct Plan {
  explicit Plan(std::uint64_t seed);

  bool victim_is_lost() const { return fault == Fault::kill || fault == Fault::stop; }
  /// The world ranks that shrink() must keep, in order.
  std::vector<int> survivors() const;

  std::string backend;
  /// By world rank.
  std::vector<int> hosts;
  /// The world comes first.
  std::vector<PlannedGroup> groups;
  std::vector<Step> steps;

  Fault fault;
  int victim = 0;
  /// The group, with the victim in it, that is aborted or sees the mismatch, and that is shrunk.
  int target = 0;
  /// The victim starts a timer for `delay` as it begins this step, or makes `wrong_call` there.
  int fault_step = 0;
  std::chrono::microseconds delay{};
  Call wrong_call{};
  /// For the group that shrink() gives.
  std::vector<Call> calls_after;
};

/// Runs one rank's part, and reports these events:
///
///     fault <time> <1 if inside a call>
///     error <group> <code> <time the call began> <time it threw> <culprits...>
///     lacks <group>       this member could not make it
///     finished
void follow(const Plan& plan, const TrialOptions& options);

}  // namespace collectives::soak
