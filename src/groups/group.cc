#include "groups/group.h"

#include "base/errors.h"
#include "base/hash.h"
#include "base/text.h"
#include "base/thread.h"
#include "call/validate.h"
#include "control/barrier.h"
#include "cuda/runtime.h"
#include "groups/child.h"
#include "groups/work.h"

namespace collectives::detail {
namespace {

/// Otherwise the function's own CUDA calls would go to device 0, and make a context there.
std::function<void()> on_current_device(std::function<void()> calls) {
  const Cuda& cuda = *load_cuda().cuda;
  return [&cuda, device = cuda.current_device(), calls = std::move(calls)] {
    const DeviceScope scope(cuda, device);
    calls();
  };
}

}  // namespace

std::shared_ptr<Group> Group::make(std::shared_ptr<ControlPlane> plane, std::uint64_t id,
                                   std::vector<int> plane_ranks, Settings settings, bool is_device_group) {
  const auto destroy = [](Group* dropped) {
    std::unique_ptr<Group> group(dropped);
    if (group->in_forked_child()) return abandon(std::move(group));
    // A callback or a queued task may hold the last handle, and a thread cannot wait for its own end.
    if (on_library_thread()) start_thread("coll-cleanup", [last = group.release()] { delete last; }).detach();
  };
  return {new Group(std::move(plane), id, std::move(plane_ranks), std::move(settings), is_device_group),
          destroy};
}

Group::Group(std::shared_ptr<ControlPlane> plane, std::uint64_t id, std::vector<int> plane_ranks,
             Settings settings, bool is_device_group)
    : settings_(std::move(settings)),
      is_device_group_(is_device_group),
      team_(std::move(plane), id, (is_device_group ? "device group " : "group ") + quote(settings_.name),
            std::move(plane_ranks)) {}

void Group::throw_untold_error() {
  if (const std::exception_ptr error = untaken_errors_.any() ? untaken_errors_.take() : nullptr) {
    untaken_errors_.note_taken(error);
    std::rethrow_exception(error);
  }
  if (team_.failure_hidden && !team_.failure_reported) throw_team_error({.kind = OpKind::synchronize});
}

void Group::throw_team_error(const Signature& call) {
  // From a task the error has yet to get through its Work.
  if (!Worker::in_task()) team_.failure_reported = true;
  throw team_.error(call);
}

[[gnu::always_inline]] inline Milliseconds Group::check_collective(Op& op, const CallOptions& options,
                                                                   Signature& call) const {
  copy_words(call, validate(op, team_.rank(), team_.size()));
  if (op.in.device().is_cuda()) check_placement(op.in.count() != 0 ? op.in : op.out);
  return timeout_of(options);
}

void Group::run(Op&& op, const CallOptions& options, Group* other) {
  const Turn turn(*this, op.kind, options, other);
  const std::uint64_t sequence = take_number();
  Signature call;
  Milliseconds timeout;
  try {
    timeout = check_collective(op, options, call);
  } catch (const Error& error) {
    refuse({.sequence = sequence, .kind = op.kind}, error);
  }
  call.sequence = sequence;
  // A device group's own tasks run beside the coordinator's calls, in any order.
  if (other != nullptr && !(is_device_group_ ? *this : *other).worker_.has_tasks())
    placement_->note_collective(call, is_device_group_, other->sequence());
  perform(call, timeout, [&](Watch& watch) {
    backend->run(op, options.stream, watch);
    extend_task(options.stream, watch);
  });
  team_.status().complete(sequence);
}

std::shared_ptr<Operation> Group::start_on_stream(Op&& op, const CallOptions& options, Group* other) {
  const Turn turn(*this, op.kind, options, other);
  run(std::move(op), options, other);
  auto operation = std::make_shared<Operation>();
  operation->group = shared_from_this();
  operation->completion = backend->follow_last_call(options.stream, timeout_of(options));
  return operation->completion ? operation : nullptr;
}

std::shared_ptr<Operation> Group::queue(Op&& op, const CallOptions& options, const GroupPair& handle,
                                        Group* other) {
  try {
    Op checked = op;
    Signature call;
    check_collective(checked, options, call);
  } catch (const Error&) {
    run(std::move(op), options, other);  // refuses it in its turn
    throw;
  }
  const auto copy_of = [](std::span<const std::size_t> counts) {
    return std::vector(counts.begin(), counts.end());
  };
  auto task = [=, this, in_counts = copy_of(op.in_counts), out_counts = copy_of(op.out_counts)]() mutable {
    op.in_counts = in_counts;
    op.out_counts = out_counts;
    run(std::move(op), options, other);
  };
  try {
    return handle.cpu->submit(std::move(task), handle.cpu != handle.device ? handle.device : nullptr);
  } catch (...) {
    ++refused_outside_;
    throw;
  }
}

void Group::add_last_call_to_task(Stream stream, const Watch& watch) {
  if (const auto call = backend->follow_last_call(stream, watch.timeout()))
    Worker::add_to_task(weak_from_this(), call);
}

std::shared_ptr<std::byte> Group::allocate_shared(std::size_t bytes, const CallOptions& options) {
  constexpr std::size_t most_bytes = std::size_t{1} << 46;
  const Signature call{.sequence = take_number(), .kind = OpKind::allocate_shared};
  if (bytes > most_bytes) {
    refuse(call, Error(ErrorCode::invalid_argument,
                       fmt::format("the size is {} bytes, but can be at most {}", bytes, most_bytes)));
  }
  std::shared_ptr<std::byte> memory;
  perform(call, admit(call, {}, options), [&](Watch& watch) {
    backend->run({OpKind::barrier}, {}, watch);
    memory = backend->allocate_shared(std::max<std::size_t>(bytes, 1), watch);
  });
  team_.status().complete(call.sequence);
  return memory;
}

std::shared_ptr<Operation> Group::submit(std::function<void()> calls, std::shared_ptr<Group> device_group) {
  refuse_if_forked();
  Turn::refuse_if_contended(*this);
  if (calling_back == nullptr) {
    throw_untold_error();
    if (device_group) device_group->throw_untold_error();
  }
  if (team_.failed()) throw_team_error({.kind = OpKind::async});
  // Not through refuse(), since only a Turn may write to the recorder.
  if (!calls) throw refusal({.kind = OpKind::async}, std::invalid_argument("the function is empty"));
  if (cpu_sibling_) catch_up_with_coordinator({});
  if (settings_.device.is_cuda()) calls = on_current_device(std::move(calls));
  auto operation = std::make_shared<Operation>();
  operation->group = shared_from_this();
  operation->completion = worker_.submit(std::move(calls), device_group != nullptr);
  operation->device_group = std::move(device_group);
  return operation;
}

void Group::catch_up_with_coordinator(const CallOptions& options) {
  // A task of this group's own was submitted after the coordinator's earlier ones had finished.
  if (cpu_sibling_->worker_.has_coordinator_tasks() && !worker_.is_this_thread())
    cpu_sibling_->catch_up(options);
}

void Group::synchronize(std::optional<Stream> stream, const CallOptions& options) {
  const Signature call{.kind = OpKind::synchronize};
  const Turn turn(*this, call.kind, options);
  perform(call, admit(call, {}, options), [&](Watch& watch) { backend->synchronize(stream, watch); });
}

void Group::refuse_if_forked() const {
  if (mark_.in_child()) {
    throw_invalid("{} belongs to the process that made it, and a forked child cannot use it", team_.label());
  }
}

void Group::wait_for_worker(const CallOptions& options) {
  refuse_if_forked();
  // A callback has queued a task in the middle of this thread's Turn, and the task waits for that to end.
  if (Turn::is_held_here(*this)) return;
  // A bad timeout is refused later, in its turn.
  const Milliseconds timeout = options.timeout > Milliseconds(0) ? *options.timeout : settings_.timeout;
  // A call on this group is about to end by itself, and may yet finish.
  if (worker_.drain(timeout, [this] { return team_.failed() && !recorder_.in_call(); })) return;
  team_.fail(team_.own_failure(
      ErrorCode::timeout, fmt::format("has spent {} in a function given to async() without making a call",
                                      format_duration(timeout))));
  throw_team_error({.kind = OpKind::async});
}

void Group::check_placement(const ConstBuffer& buffer) const {
  if (buffer.device() == settings_.device || buffer.count() == 0) return;
  throw_invalid("a buffer is on CUDA device {}, but this rank's device is {}", buffer.device().index(),
                settings_.device.is_cpu() ? fmt::format("the CPU, because {}", settings_.why_cpu)
                                          : fmt::format("CUDA device {}; GroupOptions::device chooses it",
                                                        settings_.device.index()));
}

Milliseconds Group::timeout_of(const CallOptions& options) const {
  if (!options.timeout) return settings_.timeout;
  validate_timeout(*options.timeout);
  return *options.timeout;
}

Milliseconds Group::admit(const Signature& call, std::span<const Transfer> transfers,
                          const CallOptions& options) {
  try {
    return check_transfers(transfers, options);
  } catch (const Error& error) {
    refuse(call, error);
  }
}

Error Group::refusal(const Signature& call, const std::exception& error) const {
  const std::string number = is_collective(call.kind) ? fmt::format("call #{} ", call.sequence) : "";
  return {ErrorCode::invalid_argument, fmt::format("invalid argument in {}, {}{}: {}", team_.label(), number,
                                                   to_string(call.kind), error.what())};
}

void Group::refuse(const Signature& call, const Error& error) {
  if (team_.failed()) throw_team_error(call);
  recorder_.end(recorder_.begin(call), CallRecord::State::refused);
  throw refusal(call, error);
}

void Group::throw_failure(const std::exception& error, const Signature& call, std::uint64_t entry,
                          TimePoint start) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  const ErrorCode code = ours != nullptr ? ours->code() : ErrorCode::system;
  if (code == ErrorCode::invalid_argument) {
    recorder_.end(entry, CallRecord::State::refused);
    throw refusal(call, error);
  }
  if (!team_.failed()) team_.fail(team_.own_failure(code, fmt::format("failed: {}", error.what())));
  recorder_.end(entry, CallRecord::State::failed);
  if (settings_.tracer) settings_.tracer->add_call(team_.label(), call, start, team_.error(call).what());
  throw_team_error(call);
}

GroupPair GroupPair::make(const std::shared_ptr<ControlPlane>& plane, std::uint64_t id,
                          const std::vector<int>& plane_ranks, const Settings& settings) {
  GroupPair pair{.cpu = Group::make(plane, mix(id, 0), plane_ranks, settings, false),
                 .device = Group::make(plane, mix(id, 1), plane_ranks, settings, true)};
  pair.device->cpu_sibling_ = pair.cpu;
  pair.device->recorder_.keep_order_with(pair.cpu->recorder_);
  if (settings.has_gpus) {
    pair.cpu->placement_ = pair.device->placement_ =
        std::make_shared<Placement>(pair.cpu->team(), pair.device->team());
    pair.device->placement_checks_ = pair.device->placement_->start_checks();
  }
  return pair;
}

void GroupPair::connect(Milliseconds timeout) const {
  const ChildGuard guard(cpu->team(), *this);
  for (Group* group : {device.get(), cpu.get()}) {
    group->perform(forming, timeout, [&](Watch& watch) {
      group->backend = make_backend(group->settings().request(group == device.get()), watch);
    });
  }
  await_members(timeout);
}

void GroupPair::await_members(Milliseconds timeout) const {
  cpu->perform(forming, timeout, [](Watch& watch) { meet_members(watch); });
}

}  // namespace collectives::detail
