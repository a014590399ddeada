#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "groups/child.h"
#include "groups/group.h"

namespace collectives::test {

/// Stands in front of a group's backend, and notes each split, as in "device {0, 1} {2, 3}".
class SpyBackend : public detail::Backend {
 public:
  SpyBackend(std::unique_ptr<Backend> real, std::string role, std::vector<std::string>& splits)
      : real_(std::move(real)), role_(std::move(role)), splits_(splits) {}

  std::string_view name() const noexcept override { return real_->name(); }
  void run(const detail::Op& op, Stream stream, detail::Watch& watch) override {
    real_->run(op, stream, watch);
  }
  void exchange(std::span<const Transfer> transfers, Stream stream, detail::Watch& watch) override {
    real_->exchange(transfers, stream, watch);
  }
  std::shared_ptr<detail::Completion> post(const Transfer& transfer, Stream stream,
                                           detail::Watch& watch) override {
    return real_->post(transfer, stream, watch);
  }
  std::unique_ptr<Backend> split(const detail::SplitRanks& lists, const detail::BackendRequest& request,
                                 detail::Watch* child, detail::Watch& parent) override {
    std::string& note = splits_.emplace_back(role_);
    if (request.for_device_group != (role_ == "device")) note += " for the other role";
    for (const std::vector<int>& list : lists) note += ' ' + detail::describe_list(list);
    return real_->split(lists, request, child, parent);
  }

 private:
  std::unique_ptr<Backend> real_;
  std::string role_;
  std::vector<std::string>& splits_;
};

inline void note_splits(GroupCoordinator& group, std::vector<std::string>& splits) {
  const detail::GroupPair groups = detail::Access::groups_of(group);
  groups.cpu->backend = std::make_unique<SpyBackend>(std::move(groups.cpu->backend), "cpu", splits);
  groups.device->backend = std::make_unique<SpyBackend>(std::move(groups.device->backend), "device", splits);
}

}  // namespace collectives::test
