#include <fmt/core.h>

#include <map>
#include <numeric>

#include "base/hash.h"
#include "base/text.h"
#include "base/wire.h"
#include "groups/child.h"

namespace collectives {
namespace detail {
namespace {

constexpr Signature new_group_call{.kind = OpKind::new_group};

struct Proposal {
  std::string arguments;
  std::vector<int> ranks;
  /// Makes the child's id differ from that of an earlier group with the same key.
  std::string nonce;
};

struct Hearing {
  std::map<int, Proposal> heard;
  /// Whether a rank was sent a proposal and never answered.
  bool incomplete = false;
};

/// Sends `mine` to every rank that it names and collects theirs. A rank that any of them names is drawn
/// in too, so that ranks with different lists still reach one verdict.
Hearing swap_proposals(const Proposal& mine, std::uint64_t topic, Watch& watch) {
  Team& team = watch.team();
  std::map<int, Proposal> heard = {{team.rank(), mine}};
  std::vector<int> awaited;
  const auto draw_in = [&](const std::vector<int>& ranks) {
    const std::size_t known = awaited.size();
    for (const int rank : ranks) {
      if (rank < 0 || rank >= team.size() || heard.contains(rank) || std::ranges::count(awaited, rank) != 0)
        continue;
      awaited.push_back(rank);
    }
    team.multicast(std::span(awaited).subspan(known), topic, encode(mine.arguments, mine.ranks, mine.nonce));
  };
  draw_in(mine.ranks);
  // Once the ranks are known to differ, one that was named by mistake may never come.
  std::optional<TimePoint> give_up;
  for (Milliseconds nap(0); !awaited.empty() && !(give_up && Clock::now() >= *give_up);) {
    const auto mail = team.mailbox().try_receive(awaited, topic, give_up.value_or(deadline_after(nap)));
    if (!mail) {
      if (!give_up) nap = watch.poll(awaited);
      continue;
    }
    watch.progressed();
    WireReader body(mail->second.body);
    const Proposal& theirs =
        heard[mail->first] = {body.get<std::string>(), body.get<std::vector<int>>(), body.get<std::string>()};
    std::erase(awaited, mail->first);
    if (theirs.ranks != mine.ranks) draw_in(theirs.ranks);
    if (theirs.arguments != mine.arguments) give_up = deadline_after(std::chrono::seconds(2));
  }
  return {std::move(heard), !awaited.empty()};
}

}  // namespace
}  // namespace detail

GroupCoordinator GroupCoordinator::new_group(const std::vector<int>& ranks, std::string_view key,
                                             const GroupOptions& options) {
  using namespace detail;
  Group& parent = Access::cpu_group_of(*this);
  const auto turn = Access::take_turn(*this, OpKind::new_group);
  Team& team = parent.team();
  const std::uint64_t topic = hash_text(key, hash_text("new_group"));
  const auto refuse = [&](const std::string& why) {
    parent.refuse(new_group_call, Error(ErrorCode::invalid_argument, why));
  };
  if (team.mailbox().is_answering(topic))
    refuse(fmt::format("the key {} is taken by a group or by a call that failed, but each needs its own",
                       quote(key)));
  if (std::ranges::count(ranks, rank()) == 0) {
    refuse(fmt::format("rank {} is not in {}, but only members may call it", rank(), describe_list(ranks)));
  }

  const Proposal mine{fmt::format("new_group({}, {}{})", describe_list(ranks), quote(key), describe(options)),
                      ranks, random_hex(8)};
  std::optional<Failure> objection = find_objection(parent, {ranks}, options);
  const Settings settings = parent.settings().with(options, fmt::format("{}/{}", name(), key));
  GroupPair child;
  const ChildGuard guard(team, child);
  parent.perform(new_group_call, objection ? parent.settings().timeout : settings.timeout, [&](Watch& watch) {
    const auto [heard, incomplete] = swap_proposals(mine, topic, watch);
    Opinions opinions = team.opinions();
    for (const auto& [from, proposal] : heard) opinions.add(from, proposal.arguments);
    if (!opinions.unanimous()) {
      objection =
          opinions.violation("the ranks disagree on the arguments",
                             "Every member must pass the same ranks, in one order, and the same options.");
    }
    if (incomplete) {
      // The absent rank gets the verdict if it comes late, but would take the same mail for a later call's.
      std::vector<int> everyone(static_cast<std::size_t>(team.size()));
      std::iota(everyone.begin(), everyone.end(), 0);
      parent.spoilt_keys.push_back(team.mailbox().answer_outsiders(topic, std::move(everyone), {}));
    }
    if (objection) return;
    child = GroupPair::make(team.plane(), hash_text(heard.begin()->second.nonce, team.id()),
                            team.plane_ranks(ranks), settings);
    // A rank that wrongly counts itself a member learns what the members passed, and need not time out.
    child.cpu->standing_answer =
        team.mailbox().answer_outsiders(topic, ranks, encode(mine.arguments, mine.ranks, mine.nonce));
    // No member may write to the child before all have registered it.
    const std::uint64_t ready = child.cpu->team().id();
    team.multicast(ranks, ready);
    for (const int member : ranks) {
      if (member != rank()) team.receive(member, ready, watch);
    }
    // A member that gave up before this rank had registered the child could say so only in the parent.
    if (team.failed()) throw team.error(new_group_call);
  });
  if (objection) throw team.make_error(*objection, new_group_call);
  child.connect();
  return Access::coordinator(child);
}

}  // namespace collectives
