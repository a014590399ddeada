#include "pipeline/runner.h"

#include <utility>

#include "base/blame.h"
#include "base/errors.h"
#include "base/text.h"
#include "base/timeout.h"
#include "pipeline/counts.h"

namespace collectives::detail {
namespace {

using pipeline::MicroBatch;
using pipeline::Step;
using pipeline::Tensors;

void check_parameters(const MicroBatch& work) {
  for (std::size_t index = 0; index < work.parameters.size(); ++index) {
    if (work.parameters[index].data.device().is_cuda()) {
      throw_invalid("parameter {} of a micro-batch is on a GPU, but parameters must be on the CPU", index);
    }
  }
}

Error blame_for_current_exception(const Communicator& group, std::string_view doing) {
  const auto own = [&](ErrorCode code, std::string_view what) {
    return own_fault(group, code, fmt::format("{}: {}", doing, what));
  };
  try {
    throw;
  } catch (const Error& error) {
    const Error cause =
        own(error.code() == ErrorCode::invalid_argument ? ErrorCode::aborted : error.code(), error.what());
    // A layer's call on another group knows better who is at fault.
    return {cause.code(), cause.what(), (error.culprits().empty() ? cause : error).culprits()};
  } catch (const std::exception& error) {
    return own(ErrorCode::aborted, error.what());
  } catch (...) {
    return own(ErrorCode::aborted, "it threw something that is no std::exception");
  }
}

}  // namespace

StageRunner::StageRunner(const GroupCoordinator& group, pipeline::PipelineOptions options)
    : group_(group), options_(std::move(options)), meter_(streams_, group), links_(group, streams_, meter_) {}

StageRunner::~StageRunner() {
  if (mark_.in_child()) return;
  try {
    if (streaming_) {
      fail_groups(own_fault(group_, ErrorCode::aborted, "destroyed its pipeline without calling stop()"));
    }
    if (streams_.cuda() == nullptr) return;
    closing_.emplace(*streams_.cuda(), streams_.device().index());
    streams_.join();
    try {
      links_.synchronize(streams_.home());
    } catch (const Error&) {
      // A failed group throws at once, while queued work still uses the packets' and the layers' memory.
      streams_.drain(deadline_after(std::min(group_.timeout(), longest_closing_wait)));
      throw;
    }
    meter_.collect();
  } catch (const std::exception& error) {
    group_.log(LogLevel::info, error.what());
  }
}

template <class Body>
void StageRunner::guarded(const Body& body) {
  if (mark_.in_child()) {
    throw_invalid("group {} belongs to the process that made it, and a forked child cannot use it",
                  quote(group_.name()));
  }
  try {
    links_.throw_if_failed();
    const auto scope = streams_.enter();
    body();
  } catch (...) {
    fail_with_current_exception();
  }
}

void StageRunner::fail_with_current_exception() {
  streaming_ = false;
  for (GroupCoordinator& own : links_.groups()) {
    for (const ProcessGroup& group : {own.cpu_group(), own.device_group()}) {
      if (const std::optional<Error> failure = group.failure()) {
        fail_groups(*failure);
        group.throw_if_failed();
      }
    }
  }

  std::string doing = "failed";
  for (const LayerChunk& chunk : chunks_) doing += chunk.interrupted();
  const Error cause = blame_for_current_exception(group_, doing);
  fail_groups(cause);
  try {
    group_.throw_if_failed();
  } catch (const Error&) {
    // The error is ignored. Throwing it has told ranks that wait in other groups why this one is missing.
  }
  throw Error(cause.code(),
              fmt::format("the pipeline on group {} has stopped: {}", quote(group_.name()), cause.what()),
              cause.culprits());
}

void StageRunner::fail_groups(const Error& cause) noexcept {
  for (GroupCoordinator& group : links_.groups()) group.fail(cause);
  for (Communicator& group : options_.layer_groups) group.fail(cause);
}

void StageRunner::build(const std::vector<pipeline::LayerSpec>& layers, const pipeline::Plan& plan) {
  check_same_model(group_, layers, plan);
  const int stages = group_.size();
  const auto parts = place_layers(layers, plan, stages);
  const auto chunks = static_cast<int>(plan.layers[0].size());
  guarded([&] {
    steps_ = BatchSteps(plan, group_.rank());
    const std::vector<int> slots = count_slots(plan.schedule, steps_.of(plan.micro_batches), chunks);
    const Device device = options_.device.value_or(group_.device());
    if (device.is_cuda() && device != group_.device()) {
      throw_invalid("PipelineOptions::device is CUDA device {}, but must be the group's device or the CPU",
                    device.index());
    }
    streams_.open(device, options_.stream);
    links_.connect();
    const auto scope = streams_.enter();
    for (int chunk = 0; chunk < chunks; ++chunk) {
      chunks_.emplace_back(streams_, meter_,
                           LayerChunk::Position{group_.rank(), chunk, slots[chunk],
                                                plan.schedule == pipeline::Schedule::zero_bubble});
      for (const PlacedLayer& place : parts[chunk * stages + group_.rank()]) {
        chunks_.back().add(layers[place.index], place);
      }
    }
    group_.barrier();
  });
}

void StageRunner::check_stopped(std::string_view call) const {
  if (streaming_) throw_invalid("{}() needs the other ranks, which are serving; call stop() first", call);
}

void StageRunner::check_stream_call(std::string_view call, bool for_first_rank) const {
  if (group_.is_first_rank() != for_first_rank) {
    throw_invalid("{}() was called on rank {}, but the first rank submits and the others serve", call,
                  group_.rank());
  }
  if (chunks_.size() > 1) {
    throw_invalid("{}() needs a plan with one chunk on each stage, not {}", call, chunks_.size());
  }
}

void StageRunner::check_kind(const Packet& packet, PacketKind wanted) const {
  if (packet.label().kind == wanted) return;
  throw_error(ErrorCode::contract_violation,
              "it is in {}(), but the rank before it is not; all ranks call run(), or else the first submits "
              "and the others serve",
              wanted == PacketKind::request ? "serve" : "run");
}

void StageRunner::check_batch(std::span<const MicroBatch> batch) const {
  const std::size_t most = largest_plan_count / (group_.size() * chunks_.size());
  if (batch.empty() || batch.size() > most) {
    throw_invalid("run() got {} micro-batches, but the first rank must pass from 1 to {}", batch.size(),
                  most);
  }
  std::ranges::for_each(batch, check_parameters);
}

void StageRunner::receive_first_micro_batch(std::size_t own_length) {
  Packet& packet = inbox_.take({PacketKind::activations});
  links_.exchange(false, nullptr, &packet);
  check_kind(packet, PacketKind::activations);
  step_ = packet.label().step;
  micro_batches_ = static_cast<int>(packet.label().micro_batches);
  // With a batch of the plan's length, run() promises to accept anything from the later ranks.
  if (micro_batches_ == steps_.plan().micro_batches) return;
  if (own_length == 0 || std::cmp_equal(own_length, micro_batches_)) return;
  throw_error(
      ErrorCode::contract_violation,
      "run() got {} micro-batches on stage {}, but {} on stage 0; later stages must pass as many as the "
      "first, or none",
      own_length, group_.rank(), micro_batches_);
}

std::span<const Tensors> StageRunner::unpack_results() {
  if (std::ssize(batch_outputs_) < micro_batches_) batch_outputs_.resize(micro_batches_);
  for (int index = 0; index < micro_batches_; ++index) {
    if (group_.is_last_rank()) links_.await(batch_results_[index]);
    batch_results_[index].unpack();
    batch_outputs_[index].clear();
    for (const Tensor& tensor : batch_results_[index].tensors()) batch_outputs_[index].add(tensor);
  }
  return std::span(batch_outputs_).first(micro_batches_);
}

std::span<const Tensors> StageRunner::run(std::span<const MicroBatch> batch,
                                          std::optional<std::int64_t> step_number) {
  check_stopped("run");
  const bool is_first = group_.is_first_rank();
  if (is_first) {
    check_batch(batch);
    step_ = step_number.value_or(step_);
    micro_batches_ = static_cast<int>(batch.size());
  }
  std::span<const Tensors> outputs;
  guarded([&] {
    if (!is_first) receive_first_micro_batch(batch.size());
    while ((is_first || group_.is_last_rank()) && std::ssize(batch_results_) < micro_batches_) {
      batch_results_.emplace_back(streams_, true);
    }
    for (const Step& step : std::span(steps_.of(micro_batches_)).subspan(is_first ? 0 : 1)) {
      step.kind == Step::Kind::exchange ? exchange(step) : compute(step, batch);
    }
    if (is_first) outputs = unpack_results();
    // Otherwise a stage could finish, and update its weights, from a batch that fails further on.
    const TimePoint start = Clock::now();
    links_.throw_if_failed();
    group_.barrier();
    meter_.totals.waiting += Clock::now() - start;
    meter_.collect();
    ++step_;
  });
  return outputs;
}

void StageRunner::compute(const Step& step, std::span<const MicroBatch> batch) {
  if (step.kind == Step::Kind::backward_weights)
    return chunks_[step.chunk].backward_weights(step.micro_batch);
  const bool forward = step.kind == Step::Kind::forward;
  const bool first_part = group_.is_first_rank() && step.chunk == 0;
  const bool last_part = group_.is_last_rank() && step.chunk + 1 == std::ssize(chunks_);
  const PacketLabel label{step_, step.micro_batch, forward ? PacketKind::activations : PacketKind::gradients,
                          micro_batches_};
  const Key key{label.kind, step.micro_batch, step.chunk};

  // The chunks of a lone stage hand their packets straight to each other.
  const bool alone = group_.size() == 1;
  PacketPool& pool = alone ? outbox_ : inbox_;
  const Key source_key{key.kind, key.number, key.chunk + (!alone ? 0 : forward ? -1 : 1)};
  Packet* source = (forward ? first_part : last_part) ? nullptr : &pool.find(source_key);
  if (source != nullptr) {
    source->unpack();
    source->acquire(streams_.home());
  }

  if (forward) {
    const Tensors& inputs = first_part ? batch[step.micro_batch].inputs : source->tensors();
    const Tensors& parameters = first_part ? batch[step.micro_batch].parameters : source->parameters();
    const bool trains = steps_.plan().schedule != pipeline::Schedule::forward_only;
    const Tensors& outputs = chunks_[step.chunk].forward(label, inputs, parameters, trains, options_);
    if (last_part) {
      pack(batch_results_[step.micro_batch], {step_, step.micro_batch, PacketKind::result}, outputs,
           nothing_);
    } else {
      pack(outbox_.take(key), label, outputs, parameters);
    }
  } else {
    const Tensors& gradients =
        chunks_[step.chunk].backward(step.micro_batch, source != nullptr ? source->tensors() : nothing_);
    if (!first_part) pack(outbox_.take(key), label, gradients, nothing_);
  }
  if (source != nullptr) {
    source->release(streams_.home());
    pool.give_back(source_key);
  }
}

void StageRunner::pack(Packet& packet, const PacketLabel& label, const Tensors& tensors,
                       const Tensors& parameters) {
  const TimePoint start = Clock::now();
  packet.pack(label, tensors, parameters);
  if (streams_.cuda() == nullptr) meter_.totals.transfer += Clock::now() - start;
}

void StageRunner::exchange(const Step& step) {
  const pipeline::Message& first = step.messages.front();
  if (first.kind == pipeline::Message::Kind::result) {
    Packet& result = batch_results_[first.micro_batch];
    return first.is_send ? links_.send_result(result) : links_.receive_result(result);
  }
  Packet* out = nullptr;
  Packet* in = nullptr;
  Key sent;
  Key received;
  for (const pipeline::Message& message : step.messages) {
    (message.is_send ? sent : received) = {message.kind == pipeline::Message::Kind::activations
                                               ? PacketKind::activations
                                               : PacketKind::gradients,
                                           message.micro_batch, message.chunk};
    (message.is_send ? out : in) = message.is_send ? &outbox_.find(sent) : &inbox_.take(received);
  }
  links_.exchange(first.is_send == (first.kind == pipeline::Message::Kind::activations), out, in);
  if (out != nullptr) outbox_.give_back(sent);
  if (in != nullptr) check_kind(*in, received.kind);
}

void StageRunner::submit(const MicroBatch& work, std::int64_t step, int micro_batch) {
  check_stream_call("submit", true);
  check_parameters(work);
  guarded([&] {
    streaming_ = !group_.is_last_rank();
    pass_on({step, micro_batch, PacketKind::request, in_flight() + 1}, work.inputs, work.parameters);
  });
}

void StageRunner::pass_on(const PacketLabel& label, const Tensors& inputs, const Tensors& parameters) {
  const Tensors& outputs = chunks_[0].forward(label, inputs, parameters, false, options_);
  if (group_.is_last_rank()) {
    reap_results(false);
    Packet& result = results_.take({PacketKind::result, started_});
    pack(result, {label.step, label.micro_batch, PacketKind::result}, outputs, nothing_);
    if (!group_.is_first_rank()) posted_.push_back(links_.post_result(result, label.micro_batches));
  } else {
    send_request(label, outputs, parameters);
  }
  if (group_.is_first_rank() || group_.is_last_rank()) ++started_;
}

void StageRunner::send_request(const PacketLabel& label, const Tensors& tensors, const Tensors& parameters) {
  Packet& packet = outbox_.take({label.kind});
  pack(packet, label, tensors, parameters);
  links_.exchange(true, &packet, nullptr);
  outbox_.give_back({label.kind});
}

void StageRunner::reap_results(bool all) {
  while (!posted_.empty() && (all || std::ranges::all_of(posted_.front(), &Work::test))) {
    for (Work& work : posted_.front()) work.wait();
    posted_.erase(posted_.begin());
    results_.give_back({PacketKind::result, finished_++});
  }
}

pipeline::Result StageRunner::next_result() {
  check_stream_call("next_result", true);
  if (in_flight() == 0) throw_invalid("next_result() would wait for ever, since nothing is in flight");
  Packet* result = nullptr;
  guarded([&] {
    // The caller has had the one before until now.
    if (finished_ > 0) results_.give_back({PacketKind::result, finished_ - 1});
    const Key key{PacketKind::result, finished_};
    result = group_.is_last_rank() ? &results_.find(key) : &results_.take(key);
    group_.is_last_rank() ? links_.await(*result) : links_.receive_result(*result);
    result->unpack();
    ++finished_;
  });
  return {result->label().step, result->label().micro_batch, result->tensors()};
}

void StageRunner::stop() {
  check_stream_call("stop", true);
  while (in_flight() > 0) next_result();
  guarded([&] {
    if (!group_.is_last_rank()) send_request({.kind = PacketKind::stop}, nothing_, nothing_);
    streaming_ = false;
    meter_.collect();
  });
}

void StageRunner::serve(std::optional<Milliseconds> idle_timeout) {
  check_stream_call("serve", false);
  if (idle_timeout) validate_timeout(*idle_timeout);
  guarded([&] {
    for (bool stopped = false; !stopped; inbox_.give_back({})) {
      Packet& request = inbox_.take({});
      links_.exchange(false, nullptr, &request, idle_timeout);
      stopped = request.label().kind == PacketKind::stop;
      if (stopped) continue;
      check_kind(request, PacketKind::request);
      request.unpack();
      request.acquire(streams_.home());
      pass_on(request.label(), request.tensors(), request.parameters());
      request.release(streams_.home());
    }
    if (!group_.is_last_rank()) send_request({.kind = PacketKind::stop}, nothing_, nothing_);
    reap_results(true);
    meter_.collect();
  });
}

std::vector<pipeline::StageStatistics> StageRunner::gather_statistics() {
  check_stopped("gather_statistics");
  std::vector<pipeline::StageStatistics> stages(group_.size());
  guarded([&] {
    streams_.join();
    links_.synchronize(streams_.home());
    meter_.collect();
    const pipeline::StageStatistics own = std::exchange(meter_.totals, {});
    group_.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(stages)));
  });
  return stages;
}

}  // namespace collectives::detail
