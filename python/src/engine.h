#pragma once

#include <sys/types.h>

#include "call_queue.h"
#include "transfers.h"
#include "world.h"

namespace collectives::pytorch {

/// What runs one process group. Transfers have a library group to themselves, because in PyTorch they do not
/// wait for the collectives that were issued before them.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  Engine(std::shared_ptr<World> world, const ProcessGroup& collectives, const ProcessGroup& point_to_point,
         const GlobalRanks& global_ranks);

  /// For operations that may never end.
  static Deadline short_deadline() { return std::chrono::steady_clock::now() + std::chrono::seconds(2); }

  /// Returns once the call has finished.
  void call(Call call, const CallOptions& options);
  void submit(Call call, const CallOptions& options, const WorkPtr& work);
  /// These are the call queue's, for a future's origin. If its group is closed, `run` is called at once.
  static std::function<void()> add_callback(const Origin& origin, std::function<void()> run);
  static bool wait_for_callbacks(const Origin& origin, std::chrono::steady_clock::time_point deadline);
  /// Without a peer, a receive is from any rank.
  WorkPtr transfer(c10d::OpType direction, const at::Tensor& tensor, std::optional<int> peer, int tag,
                   const CallOptions& options);
  /// Throws in a signal handler that interrupts a wait for this engine, whose thread is still in the library.
  void refuse_in_handler() const;

  /// Throws once the engine is closed.
  std::shared_ptr<World> world();
  /// The members' ranks in the world.
  const std::vector<int>& ranks() const { return ranks_; }
  const GlobalRanks& global_ranks() const { return global_ranks_; }
  int rank() const { return rank_; }
  const std::string& transport() const { return transport_; }

  bool busy() { return calls_.busy() || transfers_->busy(); }
  std::optional<Error> failure();
  void abort(const Abort& how = passing_on({}, {}));
  /// Refuses further collectives. Returns once those that were issued, and the sends, have ended.
  void drain();
  /// Leaves the group, and aborts what has not ended by the deadline. Without one it drains, and receives
  /// have the short one, since a receive that was posted just in case would never end.
  void close(Deadline deadline);

 private:
  void refuse_if_forked() const;

  pid_t process_;
  std::vector<int> ranks_;
  GlobalRanks global_ranks_;
  int rank_;
  std::string transport_;
  std::mutex world_mutex_;
  std::shared_ptr<World> world_;
  std::atomic<std::uint64_t> submitted_ = 0;
  CallQueue calls_;
  std::shared_ptr<Transfers> transfers_;
  std::mutex closing_;
};

}  // namespace collectives::pytorch
