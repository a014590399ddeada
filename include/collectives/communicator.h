#pragma once

#include <collectives/buffer.h>
#include <collectives/error.h>
#include <collectives/recorder.h>
#include <collectives/shared_memory.h>
#include <collectives/types.h>
#include <collectives/work.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace collectives {

namespace detail {
class Group;
struct Access;
}  // namespace detail

class Nonblocking;

/// Where a rank runs. It is the same in every group, but hosts and machines are numbered anew when newcomers
/// join.
struct RankInfo {
  int world_rank = 0;
  /// Ranks with the same `host` can share memory. The world's hosts are numbered from 0.
  int host = 0;
  /// Numbered likewise. Containers on one machine may be several hosts, which fail together.
  int machine = 0;
  int pid = 0;
  std::string host_name{};
  /// The IP address at which this rank tries first to reach it.
  std::string address{};
  /// The world rank of the first process in its place. A newcomer from repair() takes over its predecessor's.
  int original_rank = 0;
};

/// The operations of a group. Every root and peer is a rank of this group.
///
/// All ranks make the same collective calls in the same order. A call is refused while another thread is in
/// one. A call on CPU buffers has finished when it returns; one on CUDA buffers is ordered on its
/// stream. Failures are thrown as Error. This is a shared handle: a copy is the same group.
class Communicator {
 public:
  // There is no moved-from state: moving a handle copies it.
  Communicator(const Communicator&) = default;
  Communicator& operator=(const Communicator&) = default;
  ~Communicator() = default;

  int rank() const noexcept;
  int size() const noexcept;
  /// The members' world ranks, in group order.
  const std::vector<int>& ranks() const noexcept;
  /// The name that errors use.
  const std::string& name() const noexcept;
  /// Involves no other rank. Throws invalid_argument unless `rank` is a rank of this group.
  RankInfo rank_info(int rank) const;
  /// How long a wait may go without progress, unless its call sets a timeout.
  std::chrono::milliseconds timeout() const noexcept;

  /// Every rank gets the same bits. `out` may be `in`.
  void all_reduce(Buffer data, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  void all_reduce(ConstBuffer in, Buffer out, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  /// Only the root needs `out`, which may be its `in`.
  void reduce(ConstBuffer in, Buffer out, int root, ReduceOp op = ReduceOp::sum,
              const CallOptions& options = {});
  /// `in` holds size() blocks; rank r gets the reduction of block r. `out` may be that block of `in`.
  void reduce_scatter(ConstBuffer in, Buffer out, ReduceOp op = ReduceOp::sum,
                      const CallOptions& options = {});
  /// Block r has in_counts[r] elements. All ranks pass the same counts.
  void reduce_scatter_v(ConstBuffer in, std::span<const std::size_t> in_counts, Buffer out,
                        ReduceOp op = ReduceOp::sum, const CallOptions& options = {});

  void broadcast(Buffer data, int root, const CallOptions& options = {});
  /// `out` gets one block from each rank, in rank order. `in` may be this rank's block of `out`.
  void all_gather(ConstBuffer in, Buffer out, const CallOptions& options = {});
  /// Block r has out_counts[r] elements. All ranks pass the same counts.
  void all_gather_v(ConstBuffer in, Buffer out, std::span<const std::size_t> out_counts,
                    const CallOptions& options = {});
  /// Only the root needs `out`. Its `in` may be its own block of `out`.
  void gather(ConstBuffer in, Buffer out, int root, const CallOptions& options = {});
  /// Only the root needs `in`. Its `out` may be its own block of `in`.
  void scatter(ConstBuffer in, Buffer out, int root, const CallOptions& options = {});
  /// Block r of `in` goes to rank r, and block r of `out` comes from it. They may not overlap.
  void all_to_all(ConstBuffer in, Buffer out, const CallOptions& options = {});
  /// The counts are elements per rank, packed in rank order.
  void all_to_all_v(ConstBuffer in, std::span<const std::size_t> in_counts, Buffer out,
                    std::span<const std::size_t> out_counts, const CallOptions& options = {});
  /// Returns once every rank has called it, and has finished the earlier work on the stream that it names.
  void barrier(const CallOptions& options = {});

  /// Messages between two ranks with one tag arrive in order. A send may wait for its receive, which
  /// must have the same type and count. Tags are not negative.
  void send(ConstBuffer data, int peer, int tag = 0, const CallOptions& options = {});
  void recv(Buffer data, int peer, int tag = 0, const CallOptions& options = {});
  /// On a CPU group, send() does not wait for the receive while the messages that the peer has yet to receive
  /// are at most 16, and have at most this many bytes in all.
  std::size_t eager_bytes() const noexcept;
  /// eager_bytes() in a group of up to 16 ranks. A larger message always waits for its receive.
  static constexpr std::size_t max_eager_bytes = std::size_t{64} << 10;
  /// On a CPU group these progress whatever else the rank does. Their deadline runs while Work waits.
  Work isend(ConstBuffer data, int peer, int tag = 0, const CallOptions& options = {});
  Work irecv(Buffer data, int peer, int tag = 0, const CallOptions& options = {});
  template <TemporaryRange R>
  Work isend(R&& data, int peer, int tag = 0, const CallOptions& options = {}) = delete;
  template <TemporaryRange R>
  Work irecv(R&& data, int peer, int tag = 0, const CallOptions& options = {}) = delete;
  /// Receives from whichever rank of a CPU group sends with `tag`, and returns that rank. Of the receives
  /// that could take a message, the earliest does. It fails when a rank is lost, or all others have left.
  int recv_any(Buffer data, int tag = 0, const CallOptions& options = {});
  /// `sender` belongs to the library, like `data`, until the Work has finished.
  Work irecv_any(Buffer data, int& sender, int tag = 0, const CallOptions& options = {});
  template <TemporaryRange R>
  Work irecv_any(R&& data, int& sender, int tag = 0, const CallOptions& options = {}) = delete;
  /// Sends and receives that progress together, so their order cannot deadlock.
  void exchange(std::span<const Transfer> transfers, const CallOptions& options = {});
  void exchange(std::initializer_list<Transfer> transfers, const CallOptions& options = {});

  /// A collective that gives each rank `bytes` of its own, which the group's other ranks on its host can
  /// read. Large collectives of this group then read inputs where they lie, and need not copy them first.
  /// Sizes may differ by rank. Where the group shares no memory, this is ordinary memory.
  SharedMemory allocate_shared(std::size_t bytes, const CallOptions& options = {});
  /// Gives this rank `bytes` that those of `peers` which are on its host read through
  /// SharedMemory::of_peer(), whatever the backend. Each peer makes this call too, and names this rank.
  SharedMemory share_with(std::span<const int> peers, std::size_t bytes, const CallOptions& options = {});

  /// The collectives again, each returning a Work: `Work work = group.nonblocking().all_reduce(data)`.
  Nonblocking nonblocking() const noexcept;
  /// Runs `calls` on the group's worker thread, in submission order. A direct call first waits for
  /// what is queued, so the group sees one order. The Work ends when the calls have, on the GPU too.
  Work async(std::function<void()> calls);
  /// Waits, with the deadline, for queued and stream-ordered work.
  void synchronize(const CallOptions& options = {});
  /// Also waits for everything on `stream`, which gives the replays of a CUDA graph a deadline.
  void synchronize(Stream stream, const CallOptions& options = {});

  /// Fails the group on every rank with ErrorCode::aborted. The errors name this rank and show `reason`. Any
  /// thread may call it, and only a group's first failure counts.
  void abort(std::string_view reason = {}) noexcept;
  /// Like abort(), with the code, the culprits and the message of `cause`. It passes on another group's
  /// failure(). The code invalid_argument, which promises a usable group, becomes aborted.
  void fail(const Error& cause) noexcept;
  /// Why the group has failed, if this rank has heard that it has. The message names no call. Any thread may
  /// ask, and while the group works that takes no lock.
  std::optional<Error> failure() const;
  /// Throws what a call would throw if the group has failed. Ranks that then wait for this one in other
  /// groups blame that error's culprits.
  void throw_if_failed() const;
  /// Compares one value for each rank, such as all_gather_bytes() returns, and involves no other rank. If
  /// they differ, the result is a contract_violation that lists them between `headline` and `advice`, and
  /// blames the ranks outside the largest camp, or none if there is a tie.
  std::optional<Error> find_disagreement(std::span<const std::string> values, std::string_view headline,
                                         std::string_view advice) const;

  /// This rank's last 64 calls, oldest first; for a coordinator, those of both its groups. Any thread may
  /// ask, also during a call and after a failure.
  std::vector<CallRecord> recent_calls() const;
  /// Names a stretch of the caller's own work in the trace. Without COLLECTIVES_TRACE it does nothing,
  /// and allocates nothing.
  TraceSpan trace_span(std::string_view name, std::initializer_list<TraceArgument> arguments = {},
                       std::string_view category = "user_annotation") const;
  /// Adds work that the caller has timed, on a GPU for example. Without a trace it does nothing.
  void trace_event(const TraceEvent& event) const;
  bool is_tracing() const noexcept;
  /// Writes a line to the world's log, if COLLECTIVES_LOG lets that level through.
  void log(LogLevel level, std::string_view message) const noexcept;
  /// The totals so far; on a coordinator, its CPU group's. No call may be in progress or queued.
  Traffic traffic() const noexcept;

 protected:
  /// Calls on CUDA buffers go to `cuda`, and all others to `cpu`. They may be one group.
  Communicator(std::shared_ptr<detail::Group> cpu, std::shared_ptr<detail::Group> cuda) noexcept;

 private:
  friend struct detail::Access;

  const std::shared_ptr<detail::Group>& group_for(const ConstBuffer& buffer) const noexcept {
    return buffer.device().is_cpu() ? cpu_ : cuda_;
  }

  std::shared_ptr<detail::Group> cpu_;
  std::shared_ptr<detail::Group> cuda_;
};

}  // namespace collectives
