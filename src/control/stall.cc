#include "control/stall.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"

namespace collectives::detail {
namespace {

/// The members that have not entered a collective; or, if all have, those that fell silent inside it.
std::vector<int> holding_up(std::span<const Sighting> sightings, std::uint64_t team, std::uint64_t sequence,
                            Wait wait, std::span<const int> members) {
  std::vector<int> absent;
  std::vector<int> silent;
  for (const int rank : members) {
    const Sighting& sighting = sightings[rank];
    const GroupStatus* status = find_group(sighting.status, team);
    // What is known of a rank that has gone may be out of date, and Team::find_fatal_departure() sees to it.
    if (sighting.state == Sighting::State::gone) continue;
    if (status == nullptr && sighting.state == Sighting::State::answered) continue;  // it has left
    if (status == nullptr || status->reached(wait) < sequence) {
      absent.push_back(rank);
    } else if (status->completed < sequence && sighting.state == Sighting::State::silent) {
      silent.push_back(rank);
    }
  }
  return absent.empty() ? silent : absent;
}

class WaitGraph {
 public:
  WaitGraph(const Stall& stall, std::span<const Sighting> sightings) : stall_(stall), sightings_(sightings) {
    std::vector<int> mine;
    if (is_collective(stall.call.kind)) {
      mine = holding_up(sightings, stall.team, stall.call.sequence, stall.wait, stall.team_ranks);
    }
    if (mine.empty()) mine = stall.awaited;
    late_ = mine;
    edges_[stall.plane_rank].ranks = mine;
    for (const int rank : mine) visit(rank);
  }

  struct Edges {
    std::vector<int> ranks;
    /// Where it waits. Null if the wait has ended in an error.
    const GroupStatus* group = nullptr;
  };

  const std::vector<int>& late() const { return late_; }
  /// The ranks that were reached, nearest first, without the one that timed out.
  const std::vector<int>& chain() const { return chain_; }
  const Edges& edges(int rank) const { return edges_.at(rank); }

  std::vector<int> dead_ends() const {
    std::vector<int> ends;
    std::ranges::copy_if(chain_, std::back_inserter(ends),
                         [&](int rank) { return edges(rank).ranks.empty(); });
    return ends;
  }

  std::vector<int> on_cycles(const std::vector<int>& ranks) const {
    std::vector<int> found;
    for (const int start : ranks) {
      std::set<int> seen;
      std::vector<int> queue = edges(start).ranks;
      while (!queue.empty() && !seen.contains(start)) {
        const int rank = queue.back();
        queue.pop_back();
        if (seen.insert(rank).second) std::ranges::copy(edges(rank).ranks, std::back_inserter(queue));
      }
      if (seen.contains(start)) found.push_back(start);
    }
    return found;
  }

 private:
  std::vector<int> waits_of(const GroupStatus& group) const {
    std::vector<int> ranks;
    const auto [awaited, wait] = group.awaited;
    if (wait != Wait::elsewhere) {
      for (int rank = 0; rank < std::ssize(sightings_); ++rank) {
        if (find_group(sightings_[rank].status, group.id) != nullptr) ranks.push_back(rank);
      }
      ranks = holding_up(sightings_, group.id, group.reached(wait), wait, ranks);
    }
    // A silent member may have left no word that it is one. The relays lead to it.
    if (ranks.empty() && awaited >= 0) ranks.push_back(awaited);
    return ranks;
  }

  Edges edges_of(int rank) const {
    const Sighting& sighting = sightings_[rank];
    // A rank that has only just begun to wait was late through its own doing, unless it waits for one
    // that will never come.
    const auto long_enough = std::min<Milliseconds>(stall_.timeout / 4, std::chrono::seconds(1)).count();
    const auto is_out = [&](int other) { return sightings_[other].state != Sighting::State::answered; };
    for (const GroupStatus& group : sighting.status) {
      if (is_out(rank) || group.stalled < 0) continue;
      std::vector<int> ranks = waits_of(group);
      if (!ranks.empty() && (group.stalled >= long_enough || std::ranges::any_of(ranks, is_out))) {
        return {std::move(ranks), &group};
      }
    }
    // A rank whose last call failed for want of others was held up by them, even if it has since exited.
    const std::optional<Failure>& last_error = sighting.last_error;
    if (sighting.state != Sighting::State::silent && last_error && last_error->is_absence() &&
        std::ranges::count(last_error->culprits, rank) == 0) {
      return {last_error->culprits, nullptr};
    }
    return {};
  }

  void visit(int first) {
    for (std::vector<int> queue = {first}; !queue.empty();) {
      const int rank = queue.front();
      queue.erase(queue.begin());
      if (edges_.contains(rank)) continue;
      chain_.push_back(rank);
      std::ranges::copy((edges_[rank] = edges_of(rank)).ranks, std::back_inserter(queue));
    }
  }

  const Stall& stall_;
  std::span<const Sighting> sightings_;
  std::vector<int> late_;
  std::vector<int> chain_;
  std::map<int, Edges> edges_;
};

std::string describe_last_call(const GroupStatus& group) {
  return fmt::format("{} in {}", describe_numbered(group.last_call), group.label.data());
}

std::string describe_doings(const Sighting& sighting, const WaitGraph::Edges& edges,
                            std::span<const Member> members) {
  if (edges.group != nullptr) {
    return fmt::format("is waiting for {}, in {}", describe_ranks(members, edges.ranks),
                       describe_last_call(*edges.group));
  }
  std::string text = "is running, but has not made the call";
  if (!edges.ranks.empty()) {
    text = "had an error because of " + describe_ranks(members, edges.ranks);
  } else if (sighting.state == Sighting::State::silent) {
    text = "does not answer (it is stopped, or its host is cut off)";
  } else if (sighting.state == Sighting::State::gone) {
    text = "is gone";
  }
  if (sighting.status.empty()) return text;
  return fmt::format("{}; its last {}call was {}", text,
                     sighting.state == Sighting::State::answered ? "" : "known ",
                     describe_last_call(sighting.status.front()));
}

}  // namespace

bool all_have_come(const Stall& stall, std::span<const Sighting> sightings) {
  return is_collective(stall.call.kind) &&
         holding_up(sightings, stall.team, stall.call.sequence, stall.wait, stall.team_ranks).empty();
}

bool is_dissolving(const Stall& stall, std::span<const Sighting> sightings) {
  const WaitGraph graph(stall, sightings);
  // The rank has come to the call that it is awaited in, or is moving through an earlier one. Call 0 is
  // the forming of the group.
  const auto is_moving = [&](int rank, std::uint64_t team, std::uint64_t call) {
    const GroupStatus* theirs = find_group(sightings[rank].status, team);
    return graph.edges(rank).ranks.empty() && sightings[rank].state == Sighting::State::answered &&
           theirs != nullptr &&
           (call == 0 ? theirs->last_call.kind == OpKind::form_group
                      : theirs->entered >= call || theirs->entered > theirs->completed);
  };
  const auto holds_up_this_rank = [&](int rank) { return is_moving(rank, stall.team, stall.call.sequence); };
  const bool is_common_call = stall.wait == Wait::in_collective || stall.call.kind == OpKind::form_group;
  if (is_common_call && std::ranges::any_of(graph.late(), holds_up_this_rank)) return true;
  return std::ranges::any_of(graph.chain(), [&](int waiter) {
    const WaitGraph::Edges& edges = graph.edges(waiter);
    return edges.group != nullptr && edges.group->awaited.wait == Wait::in_collective &&
           std::ranges::any_of(
               edges.ranks, [&](int rank) { return is_moving(rank, edges.group->id, edges.group->entered); });
  });
}

std::vector<std::pair<int, int>> find_broken_links(const Stall& stall, std::span<const Sighting> sightings) {
  const WaitGraph graph(stall, sightings);
  const auto answers = [&](int rank) {
    return rank >= 0 && rank < std::ssize(sightings) && sightings[rank].state == Sighting::State::answered;
  };
  // A rank at the end of the chain is at fault, unless it has merely finished the call or sent its message.
  std::set<int> involved(graph.chain().begin(), graph.chain().end());
  involved.insert(stall.plane_rank);
  const std::vector<int> ends = graph.dead_ends();
  const bool all_came = all_have_come(stall, sightings);
  if (all_came) involved.insert(stall.team_ranks.begin(), stall.team_ranks.end());
  std::set<std::pair<int, int>> links;
  for (const int rank : involved) {
    for (const int other : sightings[rank].unreachable) {
      if (answers(rank) && answers(other) && involved.contains(other)) links.insert(std::minmax(rank, other));
    }
  }
  const auto is_excused = [&](int end) {
    return all_came || std::ranges::any_of(links, [end](const auto& link) {
             return link.first == end || link.second == end;
           });
  };
  if (!std::ranges::all_of(ends, is_excused)) return {};
  return {links.begin(), links.end()};
}

Failure explain_stall(const Stall& stall, std::span<const Sighting> sightings,
                      std::span<const Member> members) {
  constexpr std::size_t most_lines = 64;
  const WaitGraph graph(stall, sightings);
  Failure failure{
      .code = ErrorCode::timeout,
      .culprits = graph.dead_ends(),
      .cause = fmt::format("world rank {} saw no progress for {} in {}", members[stall.plane_rank].world_rank,
                           format_duration(stall.timeout), describe_numbered(stall.call))};
  if (!graph.late().empty()) failure.cause += ", waiting for " + describe_ranks(members, graph.late());
  if (std::ranges::count(sightings, Sighting::State::silent, &Sighting::state) >=
      std::ranges::count(sightings, Sighting::State::answered, &Sighting::state)) {
    failure.witness = stall.plane_rank;
    for (int rank = 0; rank < std::ssize(sightings); ++rank) {
      if (sightings[rank].state == Sighting::State::silent) failure.unheard.push_back(rank);
    }
  }
  const std::span<const int> chain = graph.chain();
  for (const int rank : chain.first(std::min(chain.size(), most_lines))) {
    failure.cause += fmt::format("\n  {} {}", describe_process(members, rank),
                                 describe_doings(sightings[rank], graph.edges(rank), members));
  }
  if (chain.size() > most_lines) failure.cause += fmt::format("\n  and {} more", chain.size() - most_lines);
  if (failure.culprits.empty() && !graph.late().empty()) {
    failure.culprits = graph.on_cycles(graph.late());
    if (failure.culprits.empty()) failure.culprits = graph.on_cycles(graph.chain());
    failure.cause += "\nThis is a deadlock. Ranks must order their calls so that each wait can end.";
  } else {
    failure.cause += "\nIf nothing is wrong but speed, raise COLLECTIVES_TIMEOUT or the group's timeout.";
  }
  return failure;
}

}  // namespace collectives::detail
