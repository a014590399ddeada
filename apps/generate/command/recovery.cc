#include "command/recovery.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "command/session.h"

namespace collectives::tools {
namespace {

/// A survivor that takes longer to notice a loss stays in the job, but that loss may then not be replaced.
constexpr std::chrono::milliseconds longest_census = std::chrono::seconds(20);

GroupCoordinator copy_of(GroupCoordinator& world) {
  std::vector<int> everyone(world.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return world.new_group(everyone, "census",
                         {.name = "census", .timeout = std::min(world.timeout(), longest_census)});
}

/// Its launcher has most likely gone too. The loss of a host's only rank tells nothing of that.
bool has_lost_a_host(const GroupCoordinator& world, const std::vector<int>& lost) {
  std::map<int, int> ranks_on;
  for (int rank = 0; rank < world.size(); ++rank) ++ranks_on[world.rank_info(rank).host];
  for (int rank = 0; rank < world.size(); ++rank) {
    const RankInfo member = world.rank_info(rank);
    if (!std::ranges::binary_search(lost, member.world_rank)) ranks_on.erase(member.host);
  }
  return std::ranges::any_of(ranks_on, [](const auto& host) { return host.second > 1; });
}

}  // namespace

// A newcomer joins only a world of full size, since one that has shrunk is not repaired.
Recovery::Recovery(GroupCoordinator& world, const GenerateFlags& flags, const LaunchedRank& launch)
    : world_(world),
      full_size_(world.size()),
      replacements_(launch.replacements.value_or(flags.keep_going || launch.is_newcomer ? 0 : -1)),
      can_replace_first_(flags.transcript && !flags.is_conversation()) {}

void Recovery::retry(const std::function<void()>& attempt) {
  while (true) {
    if (world_.ranks().front() != 0 && !can_replace_first_) {
      throw Error(ErrorCode::unavailable, "rank 0 is lost, and no other rank has its prompts and its output",
                  {0});
    }
    try {
      // All must make the same choice in successor(), whatever their launchers say.
      std::array first_ranks{replacements_};
      world_.broadcast(first_ranks, 0);
      replacements_ = first_ranks.front();
      if (replacements_left() > 0) census_ = copy_of(world_);
      return attempt();
    } catch (const Error& error) {
      if (!can_recover_from(error)) throw;
      world_ = successor(error);
      const std::vector<int>& lost = world_.shrink_report().lost_ranks;
      // A rank that was only too slow would be so again.
      if (lost.empty()) throw;
      lost_ranks_.insert(lost_ranks_.end(), lost.begin(), lost.end());
    }
  }
}

bool Recovery::can_recover_from(const Error& error) const {
  return keeps_going() && !was_interrupted() &&
         (error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::timeout);
}

int Recovery::replacements_left() const {
  if (world_.size() != full_size_) return 0;
  // Newcomers get the next world ranks.
  return replacements_ - (std::ranges::max(world_.ranks()) + 1 - full_size_);
}

bool Recovery::expects_newcomers() {
  std::optional<GroupCoordinator> census = std::exchange(census_, std::nullopt);
  if (!census) return true;
  try {
    const GroupCoordinator survivors = census->shrink();
    const std::vector<int>& lost = survivors.shrink_report().lost_ranks;
    if (std::ssize(lost) > replacements_left() || has_lost_a_host(world_, lost)) return false;
    if (survivors.is_first_rank() && !lost.empty()) {
      say(fmt::format("waiting for the launcher to replace rank{} {}", lost.size() == 1 ? "" : "s",
                      detail::format_list(lost)));
    }
  } catch (const Error&) {
    return true;  // only the world's own vote says who goes on
  }
  return true;
}

GroupCoordinator Recovery::successor(const Error& cause) {
  // This brings the ranks that are still in a call to the census.
  if (census_) world_.fail(cause);
  try {
    if (replacements_left() > 0) return expects_newcomers() ? world_.repair() : world_.shrink();
  } catch (const Error& error) {
    // All get these: too few came, or a rank that missed the census made the other call.
    if (error.code() != ErrorCode::timeout && error.code() != ErrorCode::contract_violation) throw;
  }
  return world_.shrink();
}

}  // namespace collectives::tools
