#include <fmt/core.h>

#include "base/hash.h"
#include "groups/child.h"

namespace collectives {
namespace detail {
namespace {

std::string describe_arguments(const SplitRanks& lists, const GroupOptions& options) {
  std::string text;
  for (const std::vector<int>& list : lists) text += (text.empty() ? "" : ", ") + describe_list(list);
  return fmt::format("split_group({{{}}}{})", text, describe(options));
}

/// The parent's backend takes part even where there is no child.
void split_backend(Group& parent, Group* child, const SplitRanks& lists, const BackendRequest& request) {
  Watch parent_watch(parent.team(), forming, parent.settings().timeout);
  if (child == nullptr) {
    parent.backend->split(lists, request, nullptr, parent_watch);
    return;
  }
  child->perform(forming, child->settings().timeout, [&](Watch& watch) {
    child->backend = parent.backend->split(lists, request, &watch, parent_watch);
  });
}

}  // namespace
}  // namespace detail

std::optional<GroupCoordinator> GroupCoordinator::split_group(
    const std::vector<std::vector<int>>& split_ranks, const GroupOptions& options) {
  using namespace detail;
  const GroupPair parent = Access::groups_of(*this);
  const auto turn = Access::take_turn(*this, OpKind::split_group);
  const Group::Turn device_turn(*parent.device, OpKind::form_group);
  Team& team = parent.cpu->team();
  const Signature call{.sequence = parent.cpu->sequence() + 1, .kind = OpKind::split_group};
  SplitRanks lists = split_ranks;
  std::ranges::sort(lists);
  const std::optional<Failure> objection = find_objection(*parent.cpu, lists, options);
  const Settings settings = parent.cpu->settings().with(options, fmt::format("{}/{}", name(), call.sequence));

  // The child is registered before the ranks meet, so that none can write to a rank that lacks it.
  GroupPair child;
  const ChildGuard guard(team, child);
  for (const std::vector<int>& list : lists) {
    if (objection || std::ranges::count(list, rank()) == 0) continue;
    child = GroupPair::make(team.plane(), mix(mix(team.id(), call.sequence), static_cast<unsigned>(list[0])),
                            team.plane_ranks(list), settings);
  }
  const auto violation =
      compare_arguments(*parent.cpu, describe_arguments(lists, options),
                        "Every rank must pass all of the lists, not only its own, and the same options.");
  if (violation) throw team.make_error(*violation, call);
  if (objection) throw team.make_error(*objection, call);

  split_backend(*parent.device, child.device.get(), lists, settings.request(true));
  split_backend(*parent.cpu, child.cpu.get(), lists, settings.request(false));
  if (!child.cpu) return std::nullopt;
  child.await_members(settings.timeout);
  return Access::coordinator(child);
}

}  // namespace collectives
