#include <collectives/mesh.h>
#include <fmt/format.h>

#include <map>

#include "base/errors.h"
#include "base/text.h"
#include "groups/child.h"

namespace collectives {
namespace detail {
namespace {

/// `{"dp"=2, "tp"=4}`.
std::string describe_axes(const std::vector<MeshAxis>& axes) {
  std::vector<std::string> parts;
  parts.reserve(axes.size());
  for (const MeshAxis& axis : axes) parts.push_back(fmt::format("{}={}", quote(axis.name), axis.size));
  return fmt::format("{{{}}}", fmt::join(parts, ", "));
}

/// A collective. It comes before all validation, so that no rank is refused while others go on.
void agree(const GroupCoordinator& parent, const std::string& arguments) {
  Group& group = Access::cpu_group_of(parent);
  const auto turn = Access::take_turn(parent, OpKind::split_group);
  const Signature call{.sequence = group.sequence() + 1, .kind = OpKind::split_group};
  const auto violation =
      compare_arguments(group, arguments, "Every rank must pass the same axes and options.");
  if (violation) throw group.team().make_error(*violation, call);
}

void validate_axes(const std::vector<MeshAxis>& axes, int ranks) {
  const std::string mesh = describe_axes(axes);
  if (axes.empty()) throw_invalid("the mesh has no axes, but needs at least one");
  double product = 1;  // cannot overflow into the right answer
  for (const auto& [name, size] : axes) {
    if (name.empty()) throw_invalid("an axis of the mesh {} has no name, but each needs one", mesh);
    if (std::ranges::count(axes, name, &MeshAxis::name) > 1) {
      throw_invalid("the mesh {} has the axis {} twice, but the names must differ", mesh, quote(name));
    }
    if (size < 1) {
      throw_invalid("the axis {} of the mesh {} has size {}, but needs 1 or more", quote(name), mesh, size);
    }
    product *= size;
  }
  if (product != ranks) {
    throw_invalid("the sizes of the mesh {} multiply to {:.0f}, but must multiply to the group's size, {}",
                  mesh, product, ranks);
  }
}

std::size_t find_axis(const std::vector<MeshAxis>& axes, std::string_view name) {
  const auto found = std::ranges::find(axes, name, &MeshAxis::name);
  if (found == axes.end())
    throw_invalid("{} is not an axis of the mesh {}", quote(name), describe_axes(axes));
  return static_cast<std::size_t>(found - axes.begin());
}

/// Puts together the ranks that have the same coordinates on all axes but the `free` ones.
GroupCoordinator split_along(GroupCoordinator& parent, const std::vector<MeshAxis>& axes,
                             const std::vector<std::string>& free, const GroupOptions& options) {
  std::map<int, std::vector<int>> by_first_rank;
  for (int rank = 0; rank < parent.size(); ++rank) {
    int first = rank;
    int stride = parent.size();
    for (const auto& [name, size] : axes) {
      stride /= size;
      if (std::ranges::count(free, name) != 0) first -= rank / stride % size * stride;
    }
    by_first_rank[first].push_back(rank);
  }
  SplitRanks lists;
  for (auto& [first, list] : by_first_rank) lists.push_back(std::move(list));
  return *parent.split_group(lists, options);
}

}  // namespace
}  // namespace detail

ProcessMesh::ProcessMesh(const GroupCoordinator& parent, std::vector<MeshAxis> axes,
                         const GroupOptions& options)
    : parent_(parent), axes_(std::move(axes)) {
  detail::agree(parent_,
                fmt::format("ProcessMesh({}{})", detail::describe_axes(axes_), detail::describe(options)));
  detail::validate_axes(axes_, parent_.size());
  for (const MeshAxis& axis : axes_) {
    GroupOptions named = options;
    named.name += (options.name.empty() ? "" : "/") + axis.name;
    groups_.push_back(detail::split_along(parent_, axes_, {axis.name}, named));
  }
}

GroupCoordinator ProcessMesh::group(std::string_view axis) const {
  return groups_[detail::find_axis(axes_, axis)];
}

int ProcessMesh::coordinate(std::string_view axis) const { return group(axis).rank(); }

GroupCoordinator ProcessMesh::make_group(const std::vector<std::string>& axes, const GroupOptions& options) {
  std::vector<std::string> sorted = axes;
  std::ranges::sort(sorted);
  std::vector<std::string> quoted(sorted.size());
  std::ranges::transform(sorted, quoted.begin(), detail::quote);
  detail::agree(parent_, fmt::format("make_group({{{}}}{}) of the mesh {}", fmt::join(quoted, ", "),
                                     detail::describe(options), detail::describe_axes(axes_)));
  if (sorted.empty())
    detail::throw_invalid("there are no axes to make a group of, but there must be one or more");
  for (const std::string& axis : sorted) {
    detail::find_axis(axes_, axis);
    if (std::ranges::count(sorted, axis) > 1) {
      detail::throw_invalid("the axis {} is listed twice, but may be listed only once", detail::quote(axis));
    }
  }
  GroupOptions named = options;
  if (named.name.empty()) named.name = fmt::format("{}", fmt::join(sorted, "+"));
  return detail::split_along(parent_, axes_, sorted, named);
}

}  // namespace collectives
