#include "groups/successor.h"

#include <numeric>

#include "base/text.h"

namespace collectives::detail {
namespace {

/// A local rank chooses a GPU, so a newcomer keeps its launcher's only if no other member of its host has it.
void give_local_ranks(std::vector<Identity>& identities, int first_newcomer) {
  std::set<std::pair<std::string, int>> taken;
  const auto claim = [&](const Identity& one) {
    return one.local_rank >= 0 && taken.emplace(one.host, one.local_rank).second;
  };
  for (const Identity& identity : identities) {
    if (identity.world_rank < first_newcomer) claim(identity);
  }
  std::vector<Identity*> homeless;
  for (Identity& identity : identities) {
    if (identity.world_rank >= first_newcomer && !claim(identity)) homeless.push_back(&identity);
  }
  for (Identity* identity : homeless) {
    for (identity->local_rank = 0; !claim(*identity);) ++identity->local_rank;
  }
}

}  // namespace

std::vector<int> ranks_of(const std::vector<Survivor>& survivors) {
  std::vector<int> ranks(survivors.size());
  std::ranges::transform(survivors, ranks.begin(), &Survivor::rank);
  return ranks;
}

std::set<Overlay::RankPair> blamed_links(Team& team) {
  std::set<Overlay::RankPair> links = team.plane()->overlay().broken_links();
  if (links.empty()) return links;
  std::set<int> blamed;
  const auto add = [&](const std::optional<Failure>& failure) {
    if (failure && failure->blames_links) blamed.insert(failure->culprits.begin(), failure->culprits.end());
  };
  add(team.failure());
  for (const int plane_rank : team.plane_ranks()) add(team.plane()->last_error_of(plane_rank));
  std::erase_if(
      links, [&](const auto& link) { return !blamed.contains(link.first) || !blamed.contains(link.second); });
  return links;
}

void leave_out_broken_links(const Team& team, const std::set<Overlay::RankPair>& broken_links,
                            std::vector<Survivor>& survivors) {
  const std::vector<Member>& members = team.plane()->world().members;
  const auto host_of = [&](const Survivor& survivor) { return team.member(survivor.rank).host; };
  const auto ranks_on = [&](int host) { return std::ranges::count(survivors, host, host_of); };
  std::set<std::pair<int, int>> links;
  for (const auto& [one, other] : broken_links) {
    if (members[one].host != members[other].host) {
      links.insert(std::minmax(members[one].host, members[other].host));
    } else if (std::ranges::count(survivors, team.rank_of(one), &Survivor::rank) != 0) {
      std::erase_if(survivors,
                    [rank = team.rank_of(other)](const Survivor& survivor) { return survivor.rank == rank; });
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
    std::erase_if(survivors, [&](const Survivor& survivor) { return host_of(survivor) == worst; });
  }
}

void put_in_order(std::vector<Newcomer>& waiting) {
  std::ranges::stable_sort(waiting, {}, [](const Newcomer& one) {
    return std::tie(one.application.failures, one.application.since, one.packed);
  });
  const auto repeats = std::ranges::unique(waiting, {}, &Newcomer::packed);
  waiting.erase(repeats.begin(), repeats.end());
}

ShrinkReport report_on(const Team& team, const std::vector<Survivor>& survivors) {
  ShrinkReport report{team.world_ranks(), {}, {}};
  for (const Survivor& survivor : survivors) {
    std::erase(report.lost_ranks, team.world_ranks()[survivor.rank]);
    report.completed_calls.push_back(survivor.completed_calls);
    report.completed_device_calls.push_back(survivor.completed_device_calls);
  }
  std::ranges::sort(report.lost_ranks);
  return report;
}

Invitation plan_world(Group& old, const std::vector<Survivor>& survivors, std::vector<Newcomer> newcomers) {
  const Team& team = old.team();
  const Admission& world = team.plane()->world();
  const std::size_t size = survivors.size() + newcomers.size();
  Membership membership{std::vector<Identity>(size), random_hex(16), world.next_world_rank,
                        world.generation + 1};
  Welcome welcome{.first_newcomer = world.next_world_rank,
                  .report = {report_on(team, survivors).lost_ranks, std::vector<std::uint64_t>(size),
                             std::vector<std::uint64_t>(size)},
                  .trace_origin = old.settings().tracer ? to_wall_time(old.settings().tracer->origin()) : 0};
  std::vector<int> places(size);
  std::iota(places.begin(), places.end(), 0);
  for (const Survivor& survivor : survivors) {
    membership.identities[survivor.rank] = survivor.identity;
    welcome.report.completed_calls[survivor.rank] = survivor.completed_calls;
    welcome.report.completed_device_calls[survivor.rank] = survivor.completed_device_calls;
    places[survivor.rank] = -1;
  }
  std::erase(places, -1);

  const auto fill = [&](const auto& suits) {
    for (const int place : places) {
      Identity& holder = membership.identities[place];
      const auto found =
          std::ranges::find_if(newcomers, [&](const Newcomer& one) { return suits(one.application, place); });
      if (holder.pid != 0 || found == newcomers.end()) continue;
      holder = std::move(found->application.identity);
      newcomers.erase(found);
    }
  };
  fill([&](const Application& one, int place) {
    return place < team.size() && one.original_rank == team.member(place).original_rank;
  });
  fill([&](const Application& one, int place) {
    return place < team.size() && one.identity.host_name == team.member(place).host_name;
  });
  fill([](const Application& /*one*/, int /*place*/) { return true; });
  for (const int place : places) {
    Identity& newcomer = membership.identities[place];
    newcomer.world_rank = membership.next_world_rank++;
    newcomer.original_rank = place < team.size() ? team.member(place).original_rank : newcomer.world_rank;
  }
  give_local_ranks(membership.identities, welcome.first_newcomer);
  return {world.job->facts, std::move(membership), welcome.pack()};
}

}  // namespace collectives::detail
