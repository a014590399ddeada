#pragma once

#include <collectives/channel.h>
#include <collectives/communicator.h>
#include <collectives/tensor.h>
#include <collectives/types.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace collectives {

/// A group on one backend.
class ProcessGroup : public Communicator {
 public:
  /// "shm", "tcp", "shm+tcp", "fabric", "gloo", "nccl", or the name of GroupOptions::channels.
  std::string_view backend_name() const noexcept;
  /// Whether its calls can be captured in a CUDA graph.
  bool supports_capture() const noexcept;

 private:
  friend struct detail::Access;
  explicit ProcessGroup(const std::shared_ptr<detail::Group>& group) noexcept;
};

/// What is unset comes from the parent; for init(), from the environment.
struct GroupOptions {
  /// Shown in errors.
  std::string name{};
  std::optional<BackendKind> cpu_backend{};
  std::optional<BackendKind> device_backend{};
  /// How long a wait may go without progress, or no_timeout.
  std::optional<std::chrono::milliseconds> timeout{};
  /// The default is the local rank's GPU, or the only visible one. Device::cpu() never loads CUDA.
  std::optional<Device> device{};
  /// A network of your own. It serves the CPU group, and a device group without NCCL, whose backend is left
  /// unset.
  std::shared_ptr<ChannelProvider> channels{};
  /// Only for init(). It gets the lines of this world, its subgroups and its successors in place of stderr,
  /// as far as COLLECTIVES_LOG lets them through. It is called on any thread, one call at a time, and must
  /// not use a group. What it throws is dropped.
  std::function<void(LogLevel level, std::string_view message)> log{};
};

/// What the members learnt in shrink(), repair() or grow(). It is the same on all of them.
struct ShrinkReport {
  /// The world ranks that were left behind, ascending.
  std::vector<int> lost_ranks;
  /// By rank of the new group: the number of the last collective that it finished on the old CPU group,
  /// and on the old device group. A call can finish on some survivors and fail on others. A newcomer's is 0.
  std::vector<std::uint64_t> completed_calls;
  std::vector<std::uint64_t> completed_device_calls;
};

/// A CPU group and a device group over the same ranks. A call goes to the device group if its buffers
/// are CUDA buffers, empty ones too, and otherwise to the CPU group, so the ranks must agree on that.
class GroupCoordinator : public Communicator {
 public:
  ProcessGroup& cpu_group() noexcept { return cpu_group_; }
  ProcessGroup& device_group() noexcept { return device_group_; }

  /// Ranks of this group, wrapping around.
  int next_rank() const noexcept { return (rank() + 1) % size(); }
  int prev_rank() const noexcept { return (rank() + size() - 1) % size(); }
  bool is_first_rank() const noexcept { return rank() == 0; }
  bool is_last_rank() const noexcept { return rank() == size() - 1; }
  /// This process's place among the job's processes on its host. It is the same in every group.
  int local_rank() const noexcept;
  /// Whether this machine has more of the job's ranks than cores or CPU quota, so that a rank which spins
  /// delays another.
  bool is_oversubscribed() const noexcept;
  Device device() const noexcept;

  /// Byte strings whose length the receiver does not know, over the CPU group. Each pairs only with its own
  /// kind, never with a call on a buffer. Only the root's `bytes` are read, and all ranks get them.
  std::string broadcast_bytes(std::string_view bytes, int root, const CallOptions& options = {});
  /// Every rank's bytes, in rank order.
  std::vector<std::string> all_gather_bytes(std::string_view bytes, const CallOptions& options = {});
  /// Like send(), it may wait for its receive. The peer is another rank.
  void send_bytes(std::string_view bytes, int peer, int tag = 0, const CallOptions& options = {});
  std::string recv_bytes(int peer, int tag = 0, const CallOptions& options = {});

  /// Names and shapes go over the CPU group, and each tensor over the group where the sender has it. The
  /// root gets its own `tensors` back. The others' are not read: they get new ones, in memory from
  /// `allocate`, or else from the library.
  ///
  /// A bad tensor is invalid_argument for the sender and every receiver. What `allocate` throws comes out
  /// on that rank alone, once the message has passed. The group stays usable after both.
  TensorDict broadcast_tensors(const TensorDict& tensors, int root, const TensorAllocator& allocate = {},
                               const CallOptions& options = {});
  /// Likewise between two ranks, with tag 0.
  void send_tensors(const TensorDict& tensors, int peer, const CallOptions& options = {});
  TensorDict recv_tensors(int peer, const TensorAllocator& allocate = {}, const CallOptions& options = {});

  /// Every rank calls this with the same disjoint, non-empty lists of this group's ranks, in any order,
  /// and the same options. A rank's position in its list is its rank in the child; a rank in no list
  /// gets nullopt. If the ranks differ, or agree on something invalid, all get the same error and this
  /// group stays usable.
  std::optional<GroupCoordinator> split_group(const std::vector<std::vector<int>>& split_ranks,
                                              const GroupOptions& options = {});
  /// Called by the members alone, which must agree on `ranks` (of this group), on the options, and on
  /// a `key` that no other group of this parent has.
  GroupCoordinator new_group(const std::vector<int>& ranks, std::string_view key,
                             const GroupOptions& options = {});

  /// Called by the survivors of a failure, which agree on who is left and get a working coordinator in
  /// their old order. This one is failed afterwards, if it was not already.
  ///
  /// There is never more than one successor. Ranks that are known to be dead have no vote, and of the others
  /// a majority goes on. A minority gets ErrorCode::unavailable, and a rank that the others have left behind
  /// ErrorCode::aborted.
  GroupCoordinator shrink();
  /// In place of shrink(), on the group that init() gave or on a successor of that. Waits for one newcomer
  /// for each lost rank. The size and every survivor's rank stay as they were. If too few come within the
  /// timeout, all get ErrorCode::timeout, and may call shrink() or repair() next.
  GroupCoordinator repair();
  /// A collective of the group that init() gave or of a successor. Admits the newcomers that wait, after the
  /// present members. If none does, it returns this group.
  GroupCoordinator grow();
  /// True on what init() returned to a process that joined a running job: the group that repair() or grow()
  /// made.
  bool is_newcomer() const noexcept;
  /// Empty unless this coordinator is another's successor.
  const ShrinkReport& shrink_report() const noexcept;
  /// Whether this rank has learnt that this coordinator has a successor.
  bool is_superseded() const noexcept;

 private:
  friend struct detail::Access;
  GroupCoordinator(const std::shared_ptr<detail::Group>& cpu,
                   const std::shared_ptr<detail::Group>& device) noexcept;

  ProcessGroup cpu_group_;
  ProcessGroup device_group_;
};

}  // namespace collectives
