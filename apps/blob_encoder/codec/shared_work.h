// Spreads pieces of work over the ranks of a group, and has the survivors finish those of a rank that is
// lost.
#pragma once

#include <collectives/group.h>

#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devices/progress.h"

namespace blob {

/// All ranks make the same calls, inside persist().
class SharedWork {
 public:
  using Piece = std::function<std::string(std::size_t index)>;

  /// Without a group it works alone. `progress` is told of each step.
  explicit SharedWork(Progress& progress, std::optional<collectives::GroupCoordinator> group = {});

  Progress& progress() const noexcept { return progress_; }

  bool is_first_rank() const noexcept { return !group_ || group_->is_first_rank(); }
  /// As many as there were at the start.
  std::size_t ranks() const noexcept { return ranks_; }
  /// A power of two, up to `most`, that keeps those ranks about equally busy.
  std::size_t pieces(std::size_t most) const noexcept;

  /// Runs `job` again from its start whenever a rank is lost, and first calls `on_loss` on the first rank.
  void persist(const std::function<void()>& job, const std::function<void(const std::string&)>& on_loss);

  /// Gives every rank the results of all pieces. Those that any rank still has from a step of this name are
  /// not computed again. Piece 0 goes to the first rank, and a rank runs its pieces at once. If a piece
  /// throws, all ranks throw its error.
  std::vector<std::string> step(const std::string& name, std::size_t count, const Piece& piece);
  /// Drops the results of the steps so far.
  void forget() { results_.clear(); }

  /// Each rank's result, by its rank in the original group. If `work` throws anywhere, all ranks throw.
  std::map<int, std::string> on_each_rank(const std::function<std::string()>& work);

 private:
  std::vector<std::string> exchange(const std::string& own);

  std::optional<collectives::GroupCoordinator> group_;
  Progress& progress_;
  std::size_t ranks_;
  std::map<std::string, std::vector<std::optional<std::string>>> results_;
};

/// Elements as they lie in memory, as the result of a piece.
template <class T>
std::string pack(const std::vector<T>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(T)};
}

template <class T>
std::vector<T> unpack(std::span<const std::string> pieces) {
  std::vector<T> elements;
  for (const std::string& piece : pieces) {
    const std::size_t start = elements.size();
    elements.resize(start + piece.size() / sizeof(T));
    if (!piece.empty()) std::memcpy(static_cast<void*>(&elements[start]), piece.data(), piece.size());
  }
  return elements;
}

}  // namespace blob
