// Checkpoints that a group keeps in its own memory, and that outlive some of its ranks. Link to
// collectives::checkpoint.
#pragma once

#include <collectives/buffer.h>
#include <collectives/group.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::detail {
class CheckpointManager;
class Image;
}  // namespace collectives::detail

namespace collectives::checkpoint {

struct NamedBuffer {
  std::string name;
  ConstBuffer data;
};

/// The loss of any `ranks` ranks, or else of any `hosts` whole hosts.
struct Losses {
  /// Asks a Checkpointer to bear one such loss if the group is large enough. For hosts, that is one machine,
  /// with all of its containers; or none, if `ranks` is 0.
  static constexpr int automatic = std::numeric_limits<int>::min();

  int ranks = automatic;
  int hosts = automatic;

  friend bool operator==(const Losses&, const Losses&) = default;
};

/// What one rank saved, in CPU memory. Copies share that memory, and keep it whatever is saved later.
class SavedState {
 public:
  std::uint64_t version() const noexcept { return version_; }
  /// In the order in which they were given.
  const std::vector<NamedBuffer>& buffers() const noexcept { return buffers_; }
  /// Throws invalid_argument if there is no such name.
  ConstBuffer at(std::string_view name) const;
  /// `out` must have the type and count that were saved. For a CUDA buffer the copy follows the work on
  /// `stream`. It has finished when this returns.
  void copy_to(std::string_view name, Buffer out, Stream stream = {}) const;

 private:
  friend class detail::Image;
  SavedState() = default;

  std::uint64_t version_ = 0;
  int saved_by_ = -1;  // a rank of the group that saved
  std::vector<NamedBuffer> buffers_;
  std::shared_ptr<const void> memory_;
};

/// States of one version.
struct Restored {
  /// A newcomer from repair() gets that of the rank whose place it has. One from grow() gets no buffers.
  SavedState own;
  /// By world rank: the states of the lost ranks whose heir this rank is.
  std::map<int, SavedState> inherited;
};

/// Says which rank of the survivors' group gets the state of a lost world rank. It must say the same on all.
using ChooseHeir = std::function<int(int lost_world_rank)>;

/// Keeps the last version of every rank's state, erasure-coded across a group. One thread at a time uses it.
///
/// Saving and restoring are collective. They move their data on a group of their own, which restore() and
/// the first save split off the caller's. Once a save has failed, so does every other until restore().
class Checkpointer {
 public:
  /// It involves no other rank. Throws invalid_argument if the group is too small for a number that `to_bear`
  /// gives.
  explicit Checkpointer(const GroupCoordinator& group, Losses to_bear = {});
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  /// A save that is under way fails, on the other ranks too.
  ~Checkpointer();

  /// Returns once every rank has its share of the new checkpoint, which then replaces the last. `version`
  /// is any number that all ranks agree on, such as the step. Names, sizes and devices are each rank's own.
  /// CUDA buffers are read after the work on `stream`.
  void save(std::uint64_t version, const std::vector<NamedBuffer>& state, Stream stream = {});
  /// The same, but it returns once the state is copied. It first waits for the save before it.
  void save_in_background(std::uint64_t version, const std::vector<NamedBuffer>& state, Stream stream = {});
  /// Gets the memory for a state of this size ready, in the background, so that even the first
  /// save_in_background() takes only one copy. It reads no buffer, and involves no other rank.
  void reserve(const std::vector<NamedBuffer>& state);
  /// Waits for the save that is under way, if any, and throws its error.
  void wait();

  /// Gives up any save that is under way, and returns the newest version that all of `survivors` have, or
  /// nullopt on all if there is none. Later saves are over that group, and bear as many of the losses first
  /// asked for as it can. Without `choose_heir`, lost states go to ranks 0, 1 and so on.
  ///
  /// Newcomers call it too, on a new Checkpointer. After repair() they take over their predecessors' shares,
  /// so the checkpoint is whole again.
  ///
  /// If too much is lost or corrupt, all get ErrorCode::unavailable. They can then still call own_state(),
  /// and save. If a rank is lost during the call, shrink or repair `survivors` and call it again.
  std::optional<Restored> restore(const GroupCoordinator& survivors, const ChooseHeir& choose_heir = {});
  /// Takes the buffers called `name` as slices of one array, end to end in the order of the ranks that saved
  /// them, and fills `out` from element `offset` of that array on. Every rank calls it with what restore()
  /// has just given it, and chooses its own range. If any range or type does not fit, all get
  /// invalid_argument.
  void restore_slice(const Restored& restored, std::string_view name, std::size_t offset, Buffer out,
                     Stream stream = {});
  /// This rank's part of the stored checkpoint, if there is one. It involves no other rank, and throws
  /// ErrorCode::unavailable if it is corrupt.
  std::optional<SavedState> own_state() const;

  /// What the stored checkpoint can bear on top of the ranks that restore() has found lost; before the first
  /// save, what that one will.
  Losses bearable() const;
  /// Whether it outlives the further loss of exactly these world ranks.
  bool survives(const std::vector<int>& lost_world_ranks) const;

 private:
  std::unique_ptr<detail::CheckpointManager> manager_;
};

}  // namespace collectives::checkpoint
