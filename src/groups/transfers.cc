// A group's sends and receives.
#include "base/errors.h"
#include "call/validate.h"
#include "groups/group.h"
#include "groups/work.h"

namespace collectives::detail {

Milliseconds Group::check_transfers(std::span<const Transfer> transfers, const CallOptions& options) const {
  validate_together(transfers, team_.size());
  for (const Transfer& transfer : transfers) {
    if (transfer.buffer().device().is_cuda()) check_placement(transfer.buffer());
    if (is_device_group_ && transfer.tag() != 0) {
      throw_invalid("the tag is {}, but a device group takes only tag 0", transfer.tag());
    }
  }
  return timeout_of(options);
}

template <class Note, class Body>
void Group::count_transfers(std::span<const Transfer> transfers, const Note& note, const Body& body) {
  if (!placement_) return body();
  for (const Transfer& transfer : transfers) {
    if (transfer.tag() == 0) note(placement_->count_transfer(signature_of(transfer), is_device_group_));
  }
  try {
    body();
  } catch (const Error&) {
    for (const Transfer& transfer : transfers) {
      if (transfer.tag() == 0) placement_->forget_transfer(signature_of(transfer), is_device_group_);
    }
    throw;
  }
}

void Group::exchange(std::span<const Transfer> transfers, const CallOptions& options, Group* other) {
  const Signature call =
      transfers.size() == 1 ? signature_of(transfers[0]) : Signature{.kind = OpKind::exchange};
  const Turn turn(*this, call.kind, options, other);
  const auto note = [&](const Placement::Call& placed) {
    if (other != nullptr) placement_->note_waiting(placed);
  };
  perform(call, admit(call, transfers, options), [&](Watch& watch) {
    count_transfers(transfers, note, [&] { backend->exchange(transfers, options.stream, watch); });
    extend_task(options.stream, watch);
  });
}

std::shared_ptr<Operation> Group::post(const Transfer& transfer, const CallOptions& options, Group* other) {
  if (calling_back != this) {
    const Turn turn(*this, transfer.is_send() ? OpKind::send : OpKind::recv, options, other);
    return start_transfer(transfer, options, other, true);
  }
  refuse_if_forked();
  const Turn turn(*this, std::try_to_lock);
  return start_transfer(transfer, options, other, turn.taken());
}

std::shared_ptr<Operation> Group::start_transfer(const Transfer& transfer, const CallOptions& options,
                                                 Group* other, bool has_turn) {
  const Signature call = signature_of(transfer);
  auto operation = std::make_shared<Operation>();
  operation->group = shared_from_this();
  // NCCL waits for the peer before it first connects.
  const bool may_wait = other != nullptr && backend->name() == "nccl";
  const auto note = [&](const Placement::Call& placed) {
    if (other != nullptr) operation->placed = placed;
    if (may_wait) placement_->note_waiting(placed);
  };
  const auto start = [&](Watch& watch) {
    count_transfers({&transfer, 1}, note,
                    [&] { operation->completion = backend->post(transfer, options.stream, watch); });
  };
  if (has_turn) {
    perform(call, admit(call, {&transfer, 1}, options), start);
    if (may_wait) placement_->stop_waiting(call);
    return operation;
  }
  // Only a Turn may write to the recorder, so this goes unrecorded.
  if (team_.failed()) throw team_.error(call);
  if (!backend->can_post_beside_a_call(transfer)) {
    throw refusal(call,
                  std::invalid_argument("a callback can start a transfer on a GPU only while no other thread "
                                        "is in a call; give it to async()"));
  }
  Watch watch(team_, call, check_transfers({&transfer, 1}, options));
  start(watch);
  return operation;
}

std::shared_ptr<Operation> Group::post_from_any(const Buffer& data, int tag, int& sender, bool waits,
                                                const CallOptions& options, Group* other) {
  const Transfer receive = Transfer::recv(data, any_peer, tag);
  const Signature call = signature_of(receive);
  auto operation = std::make_shared<Operation>();
  operation->group = shared_from_this();
  const auto on_match = [this, &sender, call](int peer) {
    sender = peer;
    if (placement_ && call.sequence == 0)
      placement_->count_transfer({.detail = peer, .kind = OpKind::recv}, false);
  };
  const auto start = [&](Watch& watch) {
    if (is_device_group_)
      throw_invalid("a device group cannot receive from any rank; cpu_group() can, into CUDA buffers too");
    operation->completion = backend->post_from_any(receive, on_match, options.stream, watch);
    if (!waits) return;
    operation->completion->wait_until(deadline_after(no_timeout));
    if (const std::exception_ptr& error = operation->completion->error()) std::rethrow_exception(error);
  };
  // All but the peer is checked as for a receive from rank 0.
  const Transfer checked = Transfer::recv(data, 0, tag);
  const Turn turn(*this, OpKind::recv, options, other);
  perform(call, admit(call, {&checked, 1}, options), start);
  return operation;
}

}  // namespace collectives::detail
