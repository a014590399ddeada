#include "call_queue.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>
#include <collectives/error.h>
#include <pthread.h>

#include "interpreter.h"

namespace collectives::pytorch {
namespace {

std::atomic<std::uint64_t> callbacks_attached = 0;
/// The `sequence` of the innermost callback that this thread is running, of any group, or 0.
thread_local std::uint64_t running_sequence = 0;

}  // namespace

struct CallQueue::Callback {
  bool has_started() const { return thread != std::thread::id(); }

  std::function<void()> run;
  std::uint64_t owner = 0;
  /// Orders the callbacks of all groups as they were attached. One that another attached has the other's.
  std::uint64_t sequence = 0;
  /// Valid until it has returned.
  Entries::iterator place{};
  std::thread::id thread{};
};

bool CallQueue::can_start_first() const {
  if (entries_.empty()) return false;
  const std::shared_ptr<Callback>& callback = entries_.front().callback;
  return callback == nullptr || !callback->has_started();
}

CallQueue::Callback* CallQueue::current_callback() const {
  const auto found =
      std::ranges::find(running_.rbegin(), running_.rend(), std::this_thread::get_id(), &Callback::thread);
  return found != running_.rend() ? *found : nullptr;
}

CallQueue::Entries::iterator CallQueue::end_for_this_thread() {
  auto place = entries_.end();
  // On a rank where this thread's callback ran as soon as it was attached, it came before these too.
  for (; running_sequence != 0 && place != entries_.begin(); --place) {
    const std::shared_ptr<Callback>& other = std::prev(place)->callback;
    if (other == nullptr || other->sequence <= running_sequence) break;
  }
  return place;
}

std::exception_ptr CallQueue::attempt(const Call& call, const CallOptions& options) noexcept {
  in_call_ = true;
  const auto note_end = c10::make_scope_exit([this] {
    ++progress_;
    in_call_ = false;
  });
  try {
    // Collectives write to parameters and to inference tensors, behind autograd's back.
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    call(*group_, options);
    return nullptr;
  } catch (const Error&) {
    return global_ranks_.translate(std::current_exception());
  } catch (...) {
    // PyTorch could not copy a tensor, so the library may not have seen the call.
    operations::refused()(*group_, options);
    return std::current_exception();
  }
}

template <class Body>
void CallQueue::in_turn(std::unique_lock<std::mutex>& lock, const Body& body) {
  runner_ = std::this_thread::get_id();
  ++depth_;
  lock.unlock();
  body();
  lock.lock();
  if (runner_ == std::this_thread::get_id() && --depth_ == 0) runner_ = {};
  if (closed_) changed_.notify_all();
}

void CallQueue::end_turn_early() {
  const std::lock_guard lock(mutex_);
  if (depth_ > 1) return;
  depth_ = 0;
  runner_ = {};
  changed_.notify_all();
}

void CallQueue::run_first(std::unique_lock<std::mutex>& lock) {
  if (const std::shared_ptr<Callback> callback = entries_.front().callback)
    return run_callback(lock, *callback);
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  wake_callback_thread();
  in_turn(lock, [&] {
    // The tensors are dropped here, without the lock, because that can take the GIL.
    const std::exception_ptr error = attempt(std::exchange(entry.call, nullptr), entry.options);
    const WorkPtr work = std::move(entry.work);
    work->complete(error);
    const std::lock_guard briefly(mutex_);
    if (latest_ == work.get()) latest_ = nullptr;
  });
}

void CallQueue::run_callback(std::unique_lock<std::mutex>& lock, Callback& callback) {
  callback.thread = std::this_thread::get_id();
  running_.push_back(&callback);
  lock.unlock();
  const std::uint64_t outer = std::exchange(running_sequence, callback.sequence);
  TorchWork::run_callback(std::exchange(callback.run, nullptr));  // dropping it takes the GIL
  running_sequence = outer;
  lock.lock();
  ++progress_;
  std::erase(running_, &callback);
  entries_.erase(callback.place);
  if (--unfinished_callbacks_[callback.owner] == 0) unfinished_callbacks_.erase(callback.owner);
  if (closed_ || !entries_.empty()) changed_.notify_all();
  callbacks_changed_.notify_all();
}

bool CallQueue::try_call(const Call& call, const CallOptions& options) {
  std::unique_lock lock(mutex_);
  if (failure_ || (runner_ != std::this_thread::get_id() && (closed_ || !idle()))) return false;
  std::exception_ptr error;
  in_turn(lock, [&] { error = attempt(call, options); });
  if (!entries_.empty()) changed_.notify_one();
  lock.unlock();
  if (error) throw_to_caller(error);
  return true;
}

void CallQueue::submit(Call call, const CallOptions& options, WorkPtr work) {
  std::unique_lock lock(mutex_);
  if (failure_) {
    lock.unlock();
    return work->complete(failure_);
  }
  if (runner_ == std::this_thread::get_id()) {
    entries_.push_front({std::move(call), options, std::move(work)});
    return run_first(lock);
  }
  if (const Callback* callback = current_callback()) {
    const auto entry = entries_.insert(callback->place, {std::move(call), options, std::move(work)});
    if (entry == entries_.begin() && runner_ == std::thread::id()) run_first(lock);
    return;
  }
  require(!closed_, "the process group has been destroyed");
  std::thread& needed = threads_[idle() || !threads_[0].joinable() ? 0 : 1];
  if (!needed.joinable()) needed = std::thread([this] { serve(); });
  if (!watchdog_.joinable()) watchdog_ = std::thread([this] { watch(); });
  if (latest_ != nullptr) latest_->before_later_callbacks([this] { end_turn_early(); });
  latest_ = work.get();
  // Many callers wait at once, and then they had better make the call themselves: passing it to another
  // thread and back took 75 microseconds on 2 cores.
  constexpr std::chrono::microseconds head_start(100);
  entries_.insert(end_for_this_thread(),
                  {std::move(call), options, std::move(work), std::chrono::steady_clock::now() + head_start});
  if (napping_) return;
  lock.unlock();
  changed_.notify_one();
}

std::shared_ptr<CallQueue::Callback> CallQueue::add_callback(std::uint64_t owner,
                                                             std::function<void()>& run) {
  const std::lock_guard lock(mutex_);
  const Callback* outer = current_callback();
  if (closed_ && outer == nullptr) return nullptr;
  auto callback = std::make_shared<Callback>();
  callback->run.swap(run);
  callback->owner = owner;
  callback->sequence = running_sequence != 0 ? running_sequence : ++callbacks_attached;
  callback->place = entries_.insert(outer != nullptr ? outer->place : end_for_this_thread(),
                                    {.call = {}, .options = {}, .work = {}, .callback = callback});
  ++unfinished_callbacks_[owner];
  if (callback->place == entries_.begin()) changed_.notify_all();
  return callback;
}

void CallQueue::note_ready(const std::shared_ptr<Callback>& callback) {
  const std::lock_guard lock(mutex_);
  if (callback->has_started()) return;
  ready_.push_back(callback);
  // A thread that is completing a call goes on to the first entry itself, or has another do so.
  if (runner_ != std::thread::id() && runner_ != std::this_thread::get_id()) wake_callback_thread();
}

bool CallQueue::wait_for_callbacks(std::uint64_t owner, std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return callbacks_changed_.wait_until(lock, deadline,
                                       [&] { return !unfinished_callbacks_.contains(owner); });
}

void CallQueue::hurry() {
  std::unique_lock lock(mutex_);
  if (entries_.empty()) return;
  entries_.front().due = {};
  lock.unlock();
  changed_.notify_all();
}

void CallQueue::help(TorchWork& work) {
  std::unique_lock lock(mutex_);
  const auto may_run = [this] {
    return runner_ == std::thread::id() || runner_ == std::this_thread::get_id();
  };
  while (can_start_first() && may_run() && !work.isCompleted()) run_first(lock);
  if (!entries_.empty()) changed_.notify_one();
}

void CallQueue::serve() {
  ::pthread_setname_np(::pthread_self(), "coll-torch");
  std::unique_lock lock(mutex_);
  while (!closed_ || !idle()) {
    if (runner_ != std::thread::id() || !can_start_first()) {
      changed_.wait(lock);
    } else if (const auto due = entries_.front().due; std::chrono::steady_clock::now() < due) {
      napping_ = true;
      changed_.wait_until(lock, due);
      napping_ = false;
    } else {
      run_first(lock);
    }
  }
}

bool CallQueue::has_ready_callback() {
  while (!ready_.empty() && ready_.front()->has_started()) ready_.pop_front();
  return !ready_.empty();
}

void CallQueue::wake_callback_thread() {
  if (!has_ready_callback()) return;
  if (!callback_thread_.joinable()) callback_thread_ = std::thread([this] { serve_callbacks(); });
  callbacks_changed_.notify_all();
}

void CallQueue::serve_callbacks() {
  ::pthread_setname_np(::pthread_self(), "coll-callbacks");
  std::unique_lock lock(mutex_);
  while (group_) {
    // Callbacks overlap only where one would otherwise wait for the other for ever.
    if (runner_ != std::thread::id() && running_.empty() && has_ready_callback()) {
      const std::shared_ptr<Callback> callback = ready_.front();
      run_callback(lock, *callback);
    } else {
      callbacks_changed_.wait(lock);
    }
  }
}

const CallQueue::Entry* CallQueue::blocked_call() const {
  if (in_call_ || (runner_ == std::thread::id() && can_start_first())) return nullptr;
  const auto found = std::ranges::find_if(entries_, [](const Entry& entry) { return !entry.callback; });
  return found != entries_.end() ? &*found : nullptr;
}

void CallQueue::fail_queued_calls(std::unique_lock<std::mutex>& lock, const std::string& reason) {
  try {
    throw_error(
        aborted_ ? ErrorCode::aborted : ErrorCode::timeout,
        c10::str("a call in group \"", group_->name(),
                 "\" could not start, because a future's callback that is ahead ",
                 "of it in the group's order had not returned ", reason,
                 ".\nA callback must not wait for a call that ",
                 "is behind it, as when callbacks of two groups each wait for a call on the other group."));
  } catch (const c10::Error&) {
    failure_ = std::current_exception();
  }
  // The other ranks may make the calls that this one leaves out.
  group_->abort();
  Entries failed;
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto entry = next++; !entry->callback) failed.splice(failed.end(), entries_, entry);
  }
  latest_ = nullptr;
  lock.unlock();
  for (; !failed.empty(); failed.pop_front()) failed.front().work->complete(failure_);
  lock.lock();
  changed_.notify_all();
}

void CallQueue::watch() {
  using std::chrono::milliseconds;
  ::pthread_setname_np(::pthread_self(), "coll-watchdog");
  constexpr milliseconds tick(100);
  std::unique_lock lock(mutex_);
  // Counted in ticks, so that the time for which the process was stopped does not count.
  milliseconds blocked_for(0);
  std::optional<std::uint64_t> blocked_at;
  while (!left_group_.wait_for(lock, tick, [this] { return !group_; })) {
    const Entry* const call = blocked_call();
    const auto before = std::exchange(blocked_at, call ? std::optional(progress_.load()) : std::nullopt);
    const bool stuck = call != nullptr && blocked_at == before;
    blocked_for = stuck ? blocked_for + tick : milliseconds(0);
    if (stuck && aborted_) {
      fail_queued_calls(lock, "when the group was aborted");
    } else if (stuck && blocked_for >= call->options.timeout.value_or(no_timeout)) {
      fail_queued_calls(lock, c10::str("within the timeout of ",
                                       call->options.timeout.value_or(no_timeout).count(), " ms"));
    }
    // No order is left to keep, and a callback that is stuck may be waiting for one of these.
    while (failure_ && has_ready_callback()) {
      const std::shared_ptr<Callback> callback = ready_.front();
      run_callback(lock, *callback);
    }
  }
}

bool CallQueue::busy() {
  const std::lock_guard lock(mutex_);
  return !idle();
}

std::optional<Error> CallQueue::failure() {
  const std::lock_guard lock(mutex_);
  return group_ ? group_->failure() : std::nullopt;
}

void CallQueue::abort(const Abort& how) {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
  if (group_) how(*group_);
}

void CallQueue::close(Deadline deadline) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  const auto done = [this] { return idle(); };
  if (deadline && !changed_.wait_until(lock, *deadline, done)) {
    aborted_ = true;
    group_->abort();
  }
  changed_.wait(lock, done);
  const std::optional<ProcessGroup> last_handle = std::exchange(group_, std::nullopt);
  lock.unlock();
  callbacks_changed_.notify_all();
  left_group_.notify_all();
  if (watchdog_.joinable()) watchdog_.join();
  if (callback_thread_.joinable()) callback_thread_.join();
  for (std::thread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

}  // namespace collectives::pytorch
