#pragma once

#include <collectives/group.h>
#include <collectives/store.h>

#include <map>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "errors.h"

namespace collectives::pytorch {

class Engine;

/// The library's world behind a process group and its subgroups. Sharing one lets errors use PyTorch's global
/// ranks, and follow a stall from one group into another. Its own group carries no data, so a failure of the
/// default group does not stop the survivors from forming another.
class World : public std::enable_shared_from_this<World> {
 public:
  explicit World(const GroupCoordinator& root) : root_(root), is_newcomer_(root.is_newcomer()) {}

  static std::shared_ptr<World> join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                     const GlobalRanks& global_ranks, const std::string& name,
                                     std::chrono::milliseconds timeout);
  /// Takes the rank and the address from the launcher, or waits to be admitted to a running job.
  static std::shared_ptr<World> join_launched(std::chrono::milliseconds timeout);

  const GroupCoordinator& root() const { return root_; }
  /// Whether this is the first world in which a newcomer has a group.
  bool is_newcomer() const { return is_newcomer_; }
  /// The last world that has followed from this one. Its default group may have failed to form.
  std::shared_ptr<World> latest();

  /// Called by the members alone, whose timeouts may differ. `ranks` are world ranks.
  std::shared_ptr<Engine> form(const std::vector<int>& ranks, const std::string& name,
                               std::chrono::milliseconds timeout, const GlobalRanks& global_ranks);
  /// The same for a group of the library's. It cannot be interrupted, and throws the library's errors.
  GroupCoordinator new_group(const std::vector<int>& ranks, const std::string& name,
                             std::chrono::milliseconds timeout);

  /// These fail all of this world's engines first.
  std::shared_ptr<World> shrink();
  std::shared_ptr<World> repair();
  /// Null if no newcomer was waiting.
  std::shared_ptr<World> grow();

 private:
  /// Null if it was grow() and nobody came.
  std::shared_ptr<World> succeed(GroupCoordinator (GroupCoordinator::*call)());
  void fail_engines(const std::string& reason);

  GroupCoordinator root_;
  /// For new_group().
  std::mutex mutex_;
  /// How many groups these ranks have formed, which they all know, and which so makes a key.
  std::map<std::vector<int>, int> formed_;
  bool is_newcomer_;
  /// For what follows.
  std::mutex engines_mutex_;
  std::shared_ptr<World> successor_;
  std::vector<std::weak_ptr<Engine>> engines_;
};

}  // namespace collectives::pytorch
