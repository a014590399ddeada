#include <collectives/nonblocking.h>

#include "groups/group.h"

namespace collectives {
namespace {

using detail::OpKind;

Work start(const Communicator& handle, detail::Op&& op, const CallOptions& options) {
  using detail::Access;
  const detail::GroupPair groups = Access::groups_of(handle);
  const bool is_on_cpu = (op.kind == OpKind::scatter ? op.out : op.in).device().is_cpu();
  detail::Group& group = is_on_cpu ? *groups.cpu : *groups.device;
  detail::Group* const other = Access::other_group(handle, group);
  return Work(is_on_cpu ? group.queue(std::move(op), options, groups, other)
                        : group.start_on_stream(std::move(op), options, other));
}

}  // namespace

Nonblocking Communicator::nonblocking() const noexcept { return Nonblocking(*this); }

Work Nonblocking::all_reduce(Out data, ReduceOp op, const CallOptions& options) {
  return all_reduce(data, data, op, options);
}

Work Nonblocking::all_reduce(In in, Out out, ReduceOp op, const CallOptions& options) {
  return start(
      group_,
      {.kind = OpKind::all_reduce, .in = in, .out = out, .reduction = op, .quantized = options.quantize},
      options);
}

Work Nonblocking::reduce(In in, Out out, int root, ReduceOp op, const CallOptions& options) {
  return start(group_, {OpKind::reduce, in, out, op, root}, options);
}

Work Nonblocking::reduce_scatter(In in, Out out, ReduceOp op, const CallOptions& options) {
  return start(group_, {OpKind::reduce_scatter, in, out, op}, options);
}

Work Nonblocking::reduce_scatter_v(In in, Counts in_counts, Out out, ReduceOp op,
                                   const CallOptions& options) {
  return start(
      group_,
      {.kind = OpKind::reduce_scatter_v, .in = in, .out = out, .reduction = op, .in_counts = in_counts},
      options);
}

Work Nonblocking::broadcast(Out data, int root, const CallOptions& options) {
  return start(group_, {.kind = OpKind::broadcast, .in = data, .out = data, .root = root}, options);
}

Work Nonblocking::all_gather(In in, Out out, const CallOptions& options) {
  return start(group_, {OpKind::all_gather, in, out}, options);
}

Work Nonblocking::all_gather_v(In in, Out out, Counts out_counts, const CallOptions& options) {
  return start(group_, {.kind = OpKind::all_gather_v, .in = in, .out = out, .out_counts = out_counts},
               options);
}

Work Nonblocking::gather(In in, Out out, int root, const CallOptions& options) {
  return start(group_, {.kind = OpKind::gather, .in = in, .out = out, .root = root}, options);
}

Work Nonblocking::scatter(In in, Out out, int root, const CallOptions& options) {
  return start(group_, {.kind = OpKind::scatter, .in = in, .out = out, .root = root}, options);
}

Work Nonblocking::all_to_all(In in, Out out, const CallOptions& options) {
  return start(group_, {OpKind::all_to_all, in, out}, options);
}

Work Nonblocking::all_to_all_v(In in, Counts in_counts, Out out, Counts out_counts,
                               const CallOptions& options) {
  return start(
      group_,
      {.kind = OpKind::all_to_all_v, .in = in, .out = out, .in_counts = in_counts, .out_counts = out_counts},
      options);
}

Work Nonblocking::barrier(const CallOptions& options) {
  return start(group_, {OpKind::barrier}, {.timeout = options.timeout});
}

}  // namespace collectives
