#include "backend.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.h"
#include "interpreter.h"

namespace collectives::pytorch {

using c10d::OpType;
using Result = TorchBackend::Result;

namespace {

bool is_profiling() { return at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE).has_value(); }

Tensors flatten(c10::ArrayRef<Tensors> lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace

TorchBackend::TorchBackend(std::shared_ptr<Engine> engine, std::chrono::milliseconds timeout, Role role)
    : c10d::Backend(engine->rank(), static_cast<int>(engine->ranks().size())),
      engine_(std::move(engine)),
      place_{rank_, size_},
      role_(role),
      timeout_(timeout) {
  init();
}

TorchBackend::~TorchBackend() { shutdown(); }

Engine& TorchBackend::engine() const {
  require(engine_ != nullptr,
          "the group has no members yet; with enable_reconfigure, call reconfigure() first");
  return *engine_;
}

void TorchBackend::abort() {
  if (engine_) engine_->abort();
}

void TorchBackend::shutdown() {
  if (engine_) engine_->close({});
}

// PyTorch names a backend only after it has made it.
const std::shared_ptr<const flight_recorder::Group>& TorchBackend::recorded_group() {
  std::call_once(describe_once_, [this] {
    static std::atomic<int> described = 0;
    flight_recorder::Group group{getGroupUid(), getGroupDesc(), engine().ranks(), described++};
    for (int& rank : group.global_ranks) rank = engine().global_ranks().of(rank);
    recorded_group_ = std::make_shared<const flight_recorder::Group>(std::move(group));
  });
  return recorded_group_;
}

CallOptions TorchBackend::options_with(std::chrono::milliseconds timeout) const {
  return {.timeout = library_timeout(timeout > kNoTimeout ? timeout : timeout_.load())};
}

template <class CallOpts, class Plan>
Result TorchBackend::start(OpType type, const char* title, const CallOpts& opts,
                           c10::ArrayRef<Tensors> inputs, c10::ArrayRef<Tensors> results, const Plan& plan) {
  const WithoutGil released;
  answer_interrupt();
  Engine& runner = engine();
  runner.refuse_in_handler();
  const std::uint64_t sequence = sequence_.fetch_add(1, std::memory_order_relaxed) + 1;
  const CallOptions options = options_with(opts.timeout);
  Call call;
  try {
    call = plan();
  } catch (const c10::Error& error) {
    runner.submit(operations::refused(), options,
                  c10::make_intrusive<TorchWork>(rank_, type, nullptr, Lists()));
    const std::string_view why = error.msg();
    fail("invalid argument in ", title, ": ", why.substr(0, why.rfind("\n(code=")));
  }
  flight_recorder::Ticket ticket;
  if (flight_recorder::is_on())
    ticket = flight_recorder::record(recorded_group(), title, sequence, options.timeout.value_or(no_timeout),
                                     inputs, results);
  // The profiler's event belongs to a work. And with in-flight inputs allowed, PyTorch keeps every call's
  // work.
  const bool is_watched = is_profiling();
  if (!opts.asyncOp && !is_watched && !c10d::allow_inflight_collective_as_graph_input()) {
    runner.call(std::move(call), options);
    ticket.retire(true);
    if (!flight_recorder::is_pytorchs()) return {};
    auto finished = c10::make_intrusive<TorchWork>(rank_, type, nullptr, results.vec());
    finished->sequence = sequence;
    finished->complete(nullptr);
    return finished;
  }
  auto work = c10::make_intrusive<TorchWork>(rank_, type, title, results.vec(),
                                             is_watched ? std::optional(flatten(inputs)) : std::nullopt);
  work->sequence = sequence;
  work->ticket = std::move(ticket);
  runner.submit(std::move(call), options, work);
  if (!opts.asyncOp) work->wait(kNoTimeout);
  return work;
}

Result TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return start(OpType::BROADCAST, "collectives:broadcast", opts, tensors, tensors,
               [&] { return operations::broadcast(place_, tensors, opts.rootRank, opts.rootTensor); });
}

Result TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return start(OpType::ALLREDUCE, "collectives:all_reduce", opts, tensors, tensors,
               [&] { return operations::all_reduce(tensors, opts.reduceOp); });
}

Result TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

Result TorchBackend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  return start(OpType::ALLREDUCE_COALESCED, "collectives:all_reduce_coalesced", opts, tensors, tensors,
               [&] { return operations::all_reduce_each(tensors, opts.reduceOp); });
}

Result TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return start(OpType::REDUCE, "collectives:reduce", opts, tensors, tensors,
               [&] { return operations::reduce(place_, tensors, opts.rootRank, opts.reduceOp); });
}

Result TorchBackend::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER, "collectives:all_gather", opts, inputs, outputs,
               [&] { return operations::all_gather(place_, outputs, inputs); });
}

Result TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& opts) {
  const Tensors inputs = {input};
  const Tensors outputs = {output};
  return start(OpType::_ALLGATHER_BASE, "collectives:all_gather", opts, inputs, outputs,
               [&] { return operations::all_gather_each(place_, outputs, inputs); });
}

Result TorchBackend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER_COALESCED, "collectives:all_gather_coalesced", opts, inputs, outputs,
               [&] { return operations::all_gather_by_rank(place_, outputs, inputs); });
}

Result TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& opts) {
  return start(OpType::ALLGATHER_COALESCED, "collectives:all_gather_coalesced", opts, inputs, outputs,
               [&] { return operations::all_gather_each(place_, outputs, inputs); });
}

Result TorchBackend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return start(OpType::GATHER, "collectives:gather", opts, inputs, outputs,
               [&] { return operations::gather(place_, outputs, inputs, opts.rootRank); });
}

Result TorchBackend::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
  const Tensors inputs = {input};
  const Tensors outputs = rank_ == opts.rootRank ? Tensors{output} : Tensors();
  return start(OpType::GATHER, "collectives:gather", opts, inputs, outputs,
               [&] { return operations::gather_single(place_, output, input, opts.rootRank); });
}

Result TorchBackend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) {
  return start(OpType::SCATTER, "collectives:scatter", opts, inputs, outputs,
               [&] { return operations::scatter(place_, outputs, inputs, opts.rootRank); });
}

Result TorchBackend::reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) {
  return start(OpType::REDUCE_SCATTER, "collectives:reduce_scatter", opts, inputs, outputs,
               [&] { return operations::reduce_scatter(place_, outputs, inputs, opts.reduceOp); });
}

Result TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& opts) {
  const Tensors inputs = {input};
  const Tensors outputs = {output};
  return start(OpType::_REDUCE_SCATTER_BASE, "collectives:reduce_scatter", opts, inputs, outputs,
               [&] { return operations::reduce_scatter_each(place_, outputs, inputs, opts.reduceOp); });
}

Result TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& opts) {
  // PyTorch 2.11 has no closer type.
  return start(OpType::COALESCED, "collectives:reduce_scatter_coalesced", opts, inputs, outputs,
               [&] { return operations::reduce_scatter_each(place_, outputs, inputs, opts.reduceOp); });
}

Result TorchBackend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return start(OpType::ALLTOALL, "collectives:all_to_all", opts, inputs, outputs,
               [&] { return operations::all_to_all(place_, outputs, inputs); });
}

Result TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_splits,
                                   std::vector<std::int64_t>& input_splits,
                                   const c10d::AllToAllOptions& opts) {
  const Tensors inputs = {input};
  const Tensors outputs = {output};
  return start(OpType::ALLTOALL_BASE, "collectives:all_to_all", opts, inputs, outputs, [&] {
    return operations::all_to_all_rows(place_, output, input, output_splits, input_splits);
  });
}

Result TorchBackend::barrier(const c10d::BarrierOptions& opts) {
  return start(OpType::BARRIER, "collectives:barrier", opts, {}, {}, [] { return operations::barrier(); });
}

void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = opts;
  blocking.asyncOp = false;
  // Here alone PyTorch takes zero for "at once", and not for "never".
  if (opts.timeout == kNoTimeout) blocking.timeout = std::chrono::milliseconds(1);
  barrier(blocking);
}

Result TorchBackend::transfer(OpType direction, const Tensors& tensors, std::optional<int> peer, int tag) {
  const WithoutGil released;
  answer_interrupt();
  engine().refuse_in_handler();
  return engine_->transfer(direction, operations::only(tensors), peer, tag, options_with(kNoTimeout));
}

Result TorchBackend::send(Tensors& tensors, int peer, int tag) {
  return transfer(OpType::SEND, tensors, peer, tag);
}

Result TorchBackend::recv(Tensors& tensors, int peer, int tag) {
  return transfer(OpType::RECV, tensors, peer, tag);
}

Result TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return transfer(OpType::RECVANYSOURCE, tensors, std::nullopt, tag);
}

c10::intrusive_ptr<c10d::Backend::Options> TorchBackend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

}  // namespace collectives::pytorch
