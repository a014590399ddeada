// The public operations: each builds a value and hands it to one of the handle's groups.
#include <collectives/communicator.h>

#include "base/errors.h"
#include "channels/tuning.h"
#include "groups/group.h"

namespace collectives {

using detail::Access;
using detail::Group;
using detail::OpKind;

namespace {

[[gnu::always_inline]] inline void run_on(const Communicator& handle, Group& group, detail::Op&& op,
                                          const CallOptions& options) {
  group.run(std::move(op), options, Access::other_group(handle, group));
}

[[gnu::always_inline]] inline void run_on(const Communicator& handle, Group& group, OpKind kind,
                                          const ConstBuffer& in, const Buffer& out,
                                          const CallOptions& options, ReduceOp reduction = ReduceOp::sum,
                                          int root = 0) {
  detail::Op op{.kind = kind,
                .reduction = reduction,
                .root = root,
                .quantized = kind == OpKind::all_reduce && options.quantize};
  detail::copy_words(op.in, in);
  detail::copy_words<ConstBuffer>(op.out, out);
  run_on(handle, group, std::move(op), options);
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Group> cpu, std::shared_ptr<Group> cuda) noexcept
    : cpu_(std::move(cpu)), cuda_(std::move(cuda)) {}

int Communicator::rank() const noexcept { return cpu_->team().rank(); }
int Communicator::size() const noexcept { return cpu_->team().size(); }
const std::vector<int>& Communicator::ranks() const noexcept { return cpu_->team().world_ranks(); }
const std::string& Communicator::name() const noexcept { return cpu_->settings().name; }
std::chrono::milliseconds Communicator::timeout() const noexcept { return cpu_->settings().timeout; }

RankInfo Communicator::rank_info(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::throw_invalid("invalid argument in {}, rank_info: the rank is {}, but must be from 0 to {}",
                          cpu_->team().label(), rank, size() - 1);
  }
  const detail::Member& member = cpu_->team().member(rank);
  return {ranks()[rank],       member.host,      member.machine,
          member.pid,          member.host_name, member.addresses.front(),
          member.original_rank};
}

Traffic Communicator::traffic() const noexcept { return cpu_->team().traffic(); }

void Communicator::all_reduce(Buffer data, ReduceOp op, const CallOptions& options) {
  run_on(*this, *group_for(data), OpKind::all_reduce, data, data, options, op);
}

void Communicator::all_reduce(ConstBuffer in, Buffer out, ReduceOp op, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::all_reduce, in, out, options, op);
}

void Communicator::reduce(ConstBuffer in, Buffer out, int root, ReduceOp op, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::reduce, in, out, options, op, root);
}

void Communicator::reduce_scatter(ConstBuffer in, Buffer out, ReduceOp op, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::reduce_scatter, in, out, options, op);
}

void Communicator::reduce_scatter_v(ConstBuffer in, std::span<const std::size_t> in_counts, Buffer out,
                                    ReduceOp op, const CallOptions& options) {
  run_on(*this, *group_for(in),
         {.kind = OpKind::reduce_scatter_v, .in = in, .out = out, .reduction = op, .in_counts = in_counts},
         options);
}

void Communicator::broadcast(Buffer data, int root, const CallOptions& options) {
  run_on(*this, *group_for(data), OpKind::broadcast, data, data, options, ReduceOp::sum, root);
}

void Communicator::all_gather(ConstBuffer in, Buffer out, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::all_gather, in, out, options);
}

void Communicator::all_gather_v(ConstBuffer in, Buffer out, std::span<const std::size_t> out_counts,
                                const CallOptions& options) {
  run_on(*this, *group_for(in),
         {.kind = OpKind::all_gather_v, .in = in, .out = out, .out_counts = out_counts}, options);
}

void Communicator::gather(ConstBuffer in, Buffer out, int root, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::gather, in, out, options, ReduceOp::sum, root);
}

void Communicator::scatter(ConstBuffer in, Buffer out, int root, const CallOptions& options) {
  run_on(*this, *group_for(out), OpKind::scatter, in, out, options, ReduceOp::sum, root);
}

void Communicator::all_to_all(ConstBuffer in, Buffer out, const CallOptions& options) {
  run_on(*this, *group_for(in), OpKind::all_to_all, in, out, options);
}

void Communicator::all_to_all_v(ConstBuffer in, std::span<const std::size_t> in_counts, Buffer out,
                                std::span<const std::size_t> out_counts, const CallOptions& options) {
  run_on(
      *this, *group_for(in),
      {.kind = OpKind::all_to_all_v, .in = in, .out = out, .in_counts = in_counts, .out_counts = out_counts},
      options);
}

void Communicator::barrier(const CallOptions& options) {
  const bool has_stream = options.stream != Stream();
  Group& group = has_stream && cuda_->backend->would_capture(options.stream) ? *cuda_ : *cpu_;
  run_on(*this, group, {OpKind::barrier}, options);
  // The stream may have got here only because a failure released it.
  if (has_stream) cuda_->throw_untold_error();
}

void Communicator::send(ConstBuffer data, int peer, int tag, const CallOptions& options) {
  exchange({Transfer::send(data, peer, tag)}, options);
}

void Communicator::recv(Buffer data, int peer, int tag, const CallOptions& options) {
  exchange({Transfer::recv(data, peer, tag)}, options);
}

// The ring in shared memory also holds the messages' headers and padding. A socket's buffers take more.
std::size_t Communicator::eager_bytes() const noexcept {
  static_assert(max_eager_bytes == detail::eager_bytes);
  return std::min(max_eager_bytes, detail::shm_ring_bytes(size()) / 4);
}

Work Communicator::isend(ConstBuffer data, int peer, int tag, const CallOptions& options) {
  Group& group = *group_for(data);
  return Work(group.post(Transfer::send(data, peer, tag), options, Access::other_group(*this, group)));
}

Work Communicator::irecv(Buffer data, int peer, int tag, const CallOptions& options) {
  Group& group = *group_for(data);
  return Work(group.post(Transfer::recv(data, peer, tag), options, Access::other_group(*this, group)));
}

int Communicator::recv_any(Buffer data, int tag, const CallOptions& options) {
  Group& group = *group_for(data);
  int sender = 0;
  group.post_from_any(data, tag, sender, true, options, Access::other_group(*this, group));
  return sender;
}

Work Communicator::irecv_any(Buffer data, int& sender, int tag, const CallOptions& options) {
  Group& group = *group_for(data);
  return Work(group.post_from_any(data, tag, sender, false, options, Access::other_group(*this, group)));
}

void Communicator::exchange(std::span<const Transfer> transfers, const CallOptions& options) {
  const ConstBuffer first = transfers.empty() ? ConstBuffer() : transfers[0].buffer();
  const auto elsewhere = [&](const Transfer& other) {
    return other.buffer().device().is_cpu() != first.device().is_cpu();
  };
  if (cpu_ != cuda_ && std::ranges::any_of(transfers, elsewhere)) {
    const auto turn = Access::take_turn(*this, OpKind::exchange, options);
    cpu_->refuse({.kind = OpKind::exchange},
                 Error(ErrorCode::invalid_argument,
                       "it mixes CPU and CUDA buffers, which a coordinator sends to different groups; call "
                       "cpu_group() or device_group() to use one for both"));
  }
  Group& group = *group_for(first);
  group.exchange(transfers, options, Access::other_group(*this, group));
}

void Communicator::exchange(std::initializer_list<Transfer> transfers, const CallOptions& options) {
  exchange(std::span<const Transfer>(transfers), options);
}

Work Communicator::async(std::function<void()> calls) {
  return Work(cpu_->submit(std::move(calls), cpu_ != cuda_ ? cuda_ : nullptr));
}

void Communicator::synchronize(const CallOptions& options) {
  if (cpu_ != cuda_) cpu_->synchronize(std::nullopt, options);
  cuda_->synchronize(std::nullopt, options);
}

void Communicator::synchronize(Stream stream, const CallOptions& options) {
  if (cpu_ != cuda_) cpu_->synchronize(std::nullopt, options);
  cuda_->synchronize(stream, options);
}

std::vector<CallRecord> Communicator::recent_calls() const {
  return cpu_ == cuda_ ? cpu_->recorder().read() : cuda_->recorder().read_both();
}

TraceSpan Communicator::trace_span(std::string_view name, std::initializer_list<TraceArgument> arguments,
                                   std::string_view category) const {
  const auto& tracer = cpu_->settings().tracer;
  if (!tracer) return {nullptr, {}, {}, {}};
  return {tracer, std::string(name), std::string(category), detail::Tracer::format_arguments(arguments)};
}

void Communicator::trace_event(const TraceEvent& event) const {
  if (!is_tracing() || cpu_->in_forked_child()) return;
  cpu_->settings().tracer->add_span({event.name, event.category,
                                     detail::Tracer::format_arguments(event.arguments), event.start,
                                     event.end, event.track});
}

void Communicator::log(LogLevel level, std::string_view message) const noexcept {
  cpu_->team().plane()->logger().write(level, message);
}

bool Communicator::is_tracing() const noexcept { return cpu_->settings().tracer != nullptr; }

ProcessGroup::ProcessGroup(const std::shared_ptr<Group>& group) noexcept : Communicator(group, group) {}

std::string_view ProcessGroup::backend_name() const noexcept {
  return Access::cpu_group_of(*this).backend->name();
}

bool ProcessGroup::supports_capture() const noexcept {
  return Access::cpu_group_of(*this).backend->supports_capture();
}

GroupCoordinator::GroupCoordinator(const std::shared_ptr<Group>& cpu,
                                   const std::shared_ptr<Group>& device) noexcept
    : Communicator(cpu, device),
      cpu_group_(Access::process_group(cpu)),
      device_group_(Access::process_group(device)) {}

int GroupCoordinator::local_rank() const noexcept {
  return Access::cpu_group_of(*this).team().plane()->world().local_rank;
}

bool GroupCoordinator::is_oversubscribed() const noexcept {
  return Access::cpu_group_of(*this).team().cores() != detail::Cores::own;
}

bool GroupCoordinator::is_superseded() const noexcept { return Access::cpu_group_of(*this).epoch.is_over; }

bool GroupCoordinator::is_newcomer() const noexcept {
  return Access::cpu_group_of(*this).epoch.is_first_here;
}

Device GroupCoordinator::device() const noexcept { return Access::cpu_group_of(*this).settings().device; }

const ShrinkReport& GroupCoordinator::shrink_report() const noexcept {
  return Access::cpu_group_of(*this).epoch.report;
}

}  // namespace collectives
