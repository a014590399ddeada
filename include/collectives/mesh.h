#pragma once

#include <collectives/group.h>

#include <string>
#include <string_view>
#include <vector>

namespace collectives {

struct MeshAxis {
  std::string name{};
  int size = 1;
};

/// A group's ranks laid out on named axes, the last axis innermost: with dp=2, pp=2, tp=2, rank 0 is in the
/// tp group {0, 1}, the pp group {0, 2} and the dp group {0, 4}. A copy shares the groups.
class ProcessMesh {
 public:
  /// Every rank of `parent` calls this with the same axes and options, which makes the group of each axis.
  /// The names must differ, and the sizes multiply to parent.size(). If the ranks differ, or agree on
  /// something invalid, all get the same error and `parent` stays usable.
  ProcessMesh(const GroupCoordinator& parent, std::vector<MeshAxis> axes, const GroupOptions& options = {});

  const std::vector<MeshAxis>& axes() const noexcept { return axes_; }
  /// The ranks that differ from this one on that axis alone. These two involve no other rank, and throw
  /// invalid_argument for an unknown axis.
  GroupCoordinator group(std::string_view axis) const;
  int coordinate(std::string_view axis) const;

  /// Makes a new group of the ranks that differ from this one on those axes alone. Like split_group(), it
  /// is a collective call: every rank of the parent must make it. The group keeps the parent's order,
  /// however the axes are listed, so its rank() is the coordinate on the set. Options that are unset come
  /// from the parent.
  GroupCoordinator make_group(const std::vector<std::string>& axes, const GroupOptions& options = {});

 private:
  GroupCoordinator parent_;
  std::vector<MeshAxis> axes_;
  std::vector<GroupCoordinator> groups_;
};

}  // namespace collectives
