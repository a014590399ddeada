#pragma once

#include <collectives/group.h>

#include <map>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace collectives::pytorch {

class Engine;

/// The library's world behind a process group and its subgroups. Sharing one lets errors use PyTorch's global
/// ranks, and follow a stall from one group into another. Its own group carries no data, so a failure of the
/// default group does not stop the survivors from forming another.
class World : public std::enable_shared_from_this<World> {
 public:
  /// `note` goes after the text of every error.
  World(const GroupCoordinator& root, std::string note) : root_(root), note_(std::move(note)) {}

  /// `global_ranks` are PyTorch's for the members, and empty for the default group.
  static std::shared_ptr<World> join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                     const std::vector<int>& global_ranks, const std::string& name,
                                     std::chrono::milliseconds timeout);

  /// Called by the members alone, whose timeouts may differ.
  std::shared_ptr<Engine> form(const std::vector<int>& ranks, const std::string& name,
                               std::chrono::milliseconds timeout);

 private:
  GroupCoordinator root_;
  std::string note_;
  std::mutex mutex_;
  /// How many groups these ranks have formed, which they all know, and which so makes a key.
  std::map<std::vector<int>, int> formed_;
};

}  // namespace collectives::pytorch
