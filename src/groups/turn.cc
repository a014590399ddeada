#include "backends/staging/stream_wait.h"
#include "base/errors.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

constexpr std::string_view second_thread = "another thread is in a call, and a group takes one at a time";

}  // namespace

// The wait needs no deadline, since the call that it is for has one.
void Group::Turn::contend(OpKind kind) {
  if (is_held_here(group_)) return;
  for (Pacer pacer(group_.team_); !try_take(group_.is_worker_thread()); pacer.pause()) {
    const std::uintptr_t holder = group_.caller_;
    if (holder != 0 && (holder & by_library) == 0 && !group_.is_worker_thread()) refuse(kind, second_thread);
  }
}

void Group::Turn::refuse_if_contended(Group& group) {
  const std::uintptr_t holder = group.caller_;
  if (holder == 0 || (holder & by_library) != 0 || holder == this_thread()) return;
  if (calling_back == nullptr && !group.is_worker_thread())
    throw group.refusal({.kind = OpKind::async}, std::invalid_argument(std::string(second_thread)));
}

void Group::Turn::refuse(OpKind kind, std::string_view why) {
  if (is_collective(kind)) ++group_.refused_outside_;
  throw_invalid("invalid argument in {}, {}: {}", group_.team_.label(), to_string(kind), why);
}

void Group::Turn::settle_earlier_calls(OpKind kind, Group* other) {
  if (group_.refused_outside_.load(std::memory_order_relaxed) != 0)
    group_.sequence_ += group_.refused_outside_.exchange(0);
  try {
    group_.throw_untold_error();
    if (other != nullptr) other->throw_untold_error();
  } catch (...) {
    if (is_collective(kind)) group_.take_number();
    release();
    throw;
  }
}

}  // namespace collectives::detail
