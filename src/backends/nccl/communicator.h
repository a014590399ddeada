#pragma once

#include <memory>
#include <optional>
#include <string>

#include "control/watch.h"
#include "cuda/device_task.h"

namespace collectives::detail {

/// For a wait that may be for any member. It fails at a death, but not because a member has finished and
/// left.
void poll_members(Watch& watch);

/// Owns a non-blocking ncclComm_t, the only kind that can be aborted safely. Make it and issue work with its
/// device current.
class NcclCommunicator {
 public:
  enum class State { ready, in_progress, broken };

  /// Every member of the team calls it.
  static std::unique_ptr<NcclCommunicator> create(const Cuda& cuda, int device, Watch& watch);
  /// Every member calls it, with nothing outstanding. Without a colour the result is null.
  std::unique_ptr<NcclCommunicator> split(std::optional<int> colour, int key, int size, Watch& watch);

  NcclCommunicator(const Cuda& cuda, int device, int rank, int size);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  /// Aborts it, unless it is closing already, and waits for that only briefly.
  ~NcclCommunicator();

  /// Until the state is `ready` again, nothing else may be issued, nor put on the stream.
  State issue(const Op& op, Stream stream);
  State issue(std::span<const Transfer> transfers, Stream stream);
  /// Any thread may ask. While another is inside NCCL the answer is `in_progress`.
  State state();
  /// What a broken communicator means for the team.
  Failure failure(const Team& team, ErrorCode code);

  /// Keeps memory that NCCL may use until the communicator is gone.
  void keep(std::shared_ptr<void> memory);
  /// Starts to shut it down, or to abort it, which ends its kernels. Only the first call counts.
  void close(bool orderly) noexcept;

 private:
  struct Handle;

  void await_forming(Watch& watch);

  const Cuda& cuda_;
  int device_;
  int rank_;
  int size_;
  std::shared_ptr<Handle> handle_;  // shared with the task that closes it
  std::optional<DeviceTask> closing_;
};

}  // namespace collectives::detail
