#include "transfers.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <collectives/error.h>

namespace collectives::pytorch {

struct Transfers::Entry {
  using Clock = std::chrono::steady_clock;

  /// Returns whether the transfer has ended.
  bool wait(Deadline deadline) {
    try {
      if (!deadline) transfer.wait();
      // The caller's deadline takes the place of the group's timeout, which each wait_for() starts afresh.
      while (deadline && !transfer.wait_for(std::min(*deadline - Clock::now(), Clock::duration(slice)))) {
        if (Clock::now() >= *deadline) return false;
      }
    } catch (const Error& error) {
      // The work already has the error, unless this is a forked child.
      require(work->isCompleted(), error.what());
    }
    return true;
  }

  std::chrono::milliseconds slice{};
  at::Tensor tensor;
  std::optional<Packed> data;
  WorkPtr work;
  int sender = -1;
  Work transfer;  // last, because dropping it waits for the callback, which uses the others
};

WorkPtr Transfers::post(std::weak_ptr<Engine> engine, c10d::OpType direction, const at::Tensor& tensor,
                        std::optional<int> peer, int tag, const CallOptions& options) {
  check_tensors(tensor, tensor.scalar_type());
  forget_finished();
  const bool sends = direction == c10d::OpType::SEND;
  const Wire wire = wire_of(tensor.scalar_type());
  const auto entry = std::make_shared<Entry>();
  entry->slice =
      std::min<std::chrono::milliseconds>(options.timeout.value_or(no_timeout) / 4, std::chrono::hours(1));
  entry->tensor = tensor;
  {
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    entry->data = sends ? Packed::input(entry->tensor, wire) : Packed::output(entry->tensor, wire);
  }

  const std::lock_guard one_at_a_time(posting_);
  std::optional<ProcessGroup> open = group();
  require(open.has_value(), "the process group has been destroyed");
  const char* const title = sends  ? "collectives:send"
                            : peer ? "collectives:recv"
                                   : "collectives:recvAnySource";
  entry->work = c10::make_intrusive<TorchWork>(open->rank(), direction, title, std::vector<Tensors>{{tensor}},
                                               Tensors{tensor});
  entry->work->engine = std::move(engine);
  entry->work->source = entry->sender = peer.value_or(-1);
  entry->work->drive = [list = weak_from_this(), mine = std::weak_ptr(entry)](Deadline deadline) {
    if (const auto unfinished = mine.lock()) unfinished->wait(deadline);
    if (const auto alive = list.lock()) alive->forget_finished();
  };
  try {
    const Buffer buffer = entry->data->buffer();
    entry->transfer = !peer   ? open->irecv_any(buffer, entry->sender, tag, options)
                      : sends ? open->isend(buffer, *peer, tag, options)
                              : open->irecv(buffer, *peer, tag, options);
  } catch (const Error& error) {
    global_ranks_.raise(error);
  }
  {
    const std::lock_guard lock(mutex_);
    entries_.emplace(entry.get(), entry);
  }
  entry->transfer.on_completion([this, &ended = *entry, sends](std::exception_ptr error) {
    try {
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      if (!error && !sends) ended.data->unpack();
    } catch (...) {
      error = std::current_exception();
    }
    ended.work->source = ended.sender;
    ended.work->complete(global_ranks_.translate(error));
    const std::lock_guard lock(mutex_);
    finished_.push_back(&ended);
  });
  return entry->work;
}

std::optional<ProcessGroup> Transfers::group() {
  const std::lock_guard lock(mutex_);
  return group_;
}

void Transfers::forget_finished() {
  std::vector<decltype(entries_)::node_type> dropped_without_lock;
  const std::lock_guard lock(mutex_);
  dropped_without_lock.reserve(finished_.size());
  for (const Entry* entry : finished_) dropped_without_lock.push_back(entries_.extract(entry));
  finished_.clear();
}

bool Transfers::busy() {
  const std::lock_guard lock(mutex_);
  return entries_.size() > finished_.size();
}

std::optional<Error> Transfers::failure() {
  const auto open = group();
  return open ? open->failure() : std::nullopt;
}

void Transfers::abort(const Abort& how) {
  if (auto open = group()) how(*open);
}

void Transfers::finish_sends() {
  std::vector<std::shared_ptr<Entry>> sends;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, entry] : entries_) {
      if (!entry->work->is_receive() && !entry->work->is_overdue()) sends.push_back(entry);
    }
  }
  for (const auto& send : sends) send->wait({});
}

void Transfers::close(std::chrono::steady_clock::time_point deadline) {
  std::optional<ProcessGroup> last_handle;
  decltype(entries_) left;
  {
    const std::lock_guard no_posts(posting_);
    const std::lock_guard lock(mutex_);
    last_handle = std::exchange(group_, std::nullopt);
    left.swap(entries_);
  }
  for (const auto& [key, entry] : left) {
    if (entry->wait(deadline)) continue;
    last_handle->abort();
    entry->wait({});
  }
}

}  // namespace collectives::pytorch
