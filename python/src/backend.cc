#include "backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.h"
#include "interpreter.h"

namespace collectives::pytorch {

using c10d::OpType;
using Result = TorchBackend::Result;

TorchBackend::TorchBackend(std::shared_ptr<Engine> engine, std::chrono::milliseconds timeout)
    : c10d::Backend(engine->rank(), static_cast<int>(engine->ranks().size())),
      engine_(std::move(engine)),
      place_{rank_, size_},
      timeout_(timeout) {
  init();
}

TorchBackend::~TorchBackend() { engine_->close({}); }

CallOptions TorchBackend::options_with(std::chrono::milliseconds timeout) const {
  return {.timeout = library_timeout(timeout > kNoTimeout ? timeout : timeout_.load())};
}

template <class CallOpts, class Plan>
Result TorchBackend::start(OpType type, const char* title, const CallOpts& opts,
                           c10::ArrayRef<Tensors> results, const Plan& plan) {
  const WithoutGil released;
  answer_interrupt();
  sequence_.fetch_add(1, std::memory_order_relaxed);
  const CallOptions options = options_with(opts.timeout);
  Call call;
  try {
    call = plan();
  } catch (const c10::Error& error) {
    engine_->submit(operations::refused(), options,
                    c10::make_intrusive<TorchWork>(rank_, type, nullptr, Lists()));
    fail("invalid argument in ", title, ": ", error.msg());
  }
  // In that mode PyTorch keeps every call's work, and does not expect a null one.
  if (!opts.asyncOp && !c10d::allow_inflight_collective_as_graph_input()) {
    engine_->call(std::move(call), options);
    return {};
  }
  auto work = c10::make_intrusive<TorchWork>(rank_, type, title, results.vec());
  engine_->submit(std::move(call), options, work);
  if (!opts.asyncOp) work->wait(kNoTimeout);
  return work;
}

Result TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return start(OpType::BROADCAST, "collectives:broadcast", opts, tensors,
               [&] { return operations::broadcast(place_, tensors, opts.rootRank, opts.rootTensor); });
}

Result TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return start(OpType::ALLREDUCE, "collectives:all_reduce", opts, tensors,
               [&] { return operations::all_reduce(tensors, opts.reduceOp); });
}

Result TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);  // which says that it takes none
}

Result TorchBackend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  return start(OpType::ALLREDUCE_COALESCED, "collectives:all_reduce_coalesced", opts, tensors,
               [&] { return operations::all_reduce_each(tensors, opts.reduceOp); });
}

Result TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return start(OpType::REDUCE, "collectives:reduce", opts, tensors,
               [&] { return operations::reduce(place_, tensors, opts.rootRank, opts.reduceOp); });
}

Result TorchBackend::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER, "collectives:all_gather", opts, outputs,
               [&] { return operations::all_gather(place_, outputs, inputs); });
}

Result TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& opts) {
  const Tensors outputs = {output};
  return start(OpType::_ALLGATHER_BASE, "collectives:all_gather", opts, outputs,
               [&] { return operations::all_gather_each(place_, outputs, {input}); });
}

Result TorchBackend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER_COALESCED, "collectives:all_gather_coalesced", opts, outputs,
               [&] { return operations::all_gather_by_rank(place_, outputs, inputs); });
}

Result TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER_COALESCED, "collectives:all_gather_coalesced", opts, outputs,
               [&] { return operations::all_gather_each(place_, outputs, inputs); });
}

Result TorchBackend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return start(OpType::GATHER, "collectives:gather", opts, outputs,
               [&] { return operations::gather(place_, outputs, inputs, opts.rootRank); });
}

Result TorchBackend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) {
  return start(OpType::SCATTER, "collectives:scatter", opts, outputs,
               [&] { return operations::scatter(place_, outputs, inputs, opts.rootRank); });
}

Result TorchBackend::reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) {
  return start(OpType::REDUCE_SCATTER, "collectives:reduce_scatter", opts, outputs,
               [&] { return operations::reduce_scatter(place_, outputs, inputs, opts.reduceOp); });
}

Result TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& opts) {
  const Tensors outputs = {output};
  return start(OpType::_REDUCE_SCATTER_BASE, "collectives:reduce_scatter", opts, outputs,
               [&] { return operations::reduce_scatter_each(place_, outputs, {input}, opts.reduceOp); });
}

Result TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& opts) {
  // PyTorch 2.11 has no closer type.
  return start(OpType::COALESCED, "collectives:reduce_scatter_coalesced", opts, outputs,
               [&] { return operations::reduce_scatter_each(place_, outputs, inputs, opts.reduceOp); });
}

Result TorchBackend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return start(OpType::ALLTOALL, "collectives:all_to_all", opts, outputs,
               [&] { return operations::all_to_all(place_, outputs, inputs); });
}

Result TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_splits,
                                   std::vector<std::int64_t>& input_splits,
                                   const c10d::AllToAllOptions& opts) {
  const Tensors outputs = {output};
  return start(OpType::ALLTOALL_BASE, "collectives:all_to_all", opts, outputs, [&] {
    return operations::all_to_all_rows(place_, output, input, output_splits, input_splits);
  });
}

Result TorchBackend::barrier(const c10d::BarrierOptions& opts) {
  return start(OpType::BARRIER, "collectives:barrier", opts, {}, [] { return operations::barrier(); });
}

void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = opts;
  blocking.asyncOp = false;
  barrier(blocking);
}

Result TorchBackend::transfer(OpType direction, const Tensors& tensors, int peer, int tag) {
  const WithoutGil released;
  answer_interrupt();
  return engine_->transfers().post(direction, operations::only(tensors), peer, tag, options_with(kNoTimeout));
}

Result TorchBackend::send(Tensors& tensors, int peer, int tag) {
  return transfer(OpType::SEND, tensors, peer, tag);
}

Result TorchBackend::recv(Tensors& tensors, int peer, int tag) {
  return transfer(OpType::RECV, tensors, peer, tag);
}

Result TorchBackend::recvAnysource(Tensors& /*tensors*/, int /*tag*/) {
  fail("the collectives backend cannot receive from any source; pass src, or use a gloo group");
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& opts) {
  std::vector<int> members;
  for (const int rank : ranks) {
    require(rank >= 0 && rank < size_, "a rank of the split is ", rank, ", but must be from 0 to ",
            size_ - 1);
    members.push_back(engine_->ranks()[rank]);
  }
  if (std::ranges::count(ranks, rank_) == 0) return {};
  auto engine = engine_->world()->form(members, opts->group_name, library_timeout(opts->timeout));
  return c10::make_intrusive<TorchBackend>(std::move(engine), opts->timeout);
}

c10::intrusive_ptr<c10d::Backend::Options> TorchBackend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

}  // namespace collectives::pytorch
