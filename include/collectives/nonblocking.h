#pragma once

#include <collectives/communicator.h>

namespace collectives {

/// A group's collectives, which return a Work in place of waiting. They keep their place among the group's
/// other calls, and match the blocking ones of other ranks. Counts are copied. Bad arguments are thrown by
/// the call itself, once the calls before it have ended.
///
/// A call on CPU buffers is queued as by Communicator::async(). One on CUDA buffers needs no thread: it is
/// ordered on its stream like the blocking call, and waits for the other hosts as that does. On NCCL its Work
/// ends when the GPU has finished it. Other backends have finished it when it returns.
class Nonblocking {
 public:
  /// A buffer that must outlive the call, and so cannot be made from a temporary container.
  template <class View>
  struct Borrowed : View {
    using View::View;
    constexpr Borrowed(View view) noexcept : View(view) {}
    template <TemporaryRange R>
    Borrowed(R&& range) = delete;
  };
  using In = Borrowed<ConstBuffer>;
  using Out = Borrowed<Buffer>;
  using Counts = std::span<const std::size_t>;

  Work all_reduce(Out data, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  Work all_reduce(In in, Out out, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  Work reduce(In in, Out out, int root, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  Work reduce_scatter(In in, Out out, ReduceOp op = ReduceOp::sum, const CallOptions& options = {});
  Work reduce_scatter_v(In in, Counts in_counts, Out out, ReduceOp op = ReduceOp::sum,
                        const CallOptions& options = {});
  Work broadcast(Out data, int root, const CallOptions& options = {});
  Work all_gather(In in, Out out, const CallOptions& options = {});
  Work all_gather_v(In in, Out out, Counts out_counts, const CallOptions& options = {});
  Work gather(In in, Out out, int root, const CallOptions& options = {});
  Work scatter(In in, Out out, int root, const CallOptions& options = {});
  Work all_to_all(In in, Out out, const CallOptions& options = {});
  Work all_to_all_v(In in, Counts in_counts, Out out, Counts out_counts, const CallOptions& options = {});
  /// A barrier of the hosts. It takes no stream.
  Work barrier(const CallOptions& options = {});

 private:
  friend class Communicator;
  explicit Nonblocking(const Communicator& group) noexcept : group_(group) {}

  Communicator group_;
};

}  // namespace collectives
