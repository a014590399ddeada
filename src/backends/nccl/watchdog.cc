#include "backends/nccl/watchdog.h"

#include "backends/staging/stream_wait.h"
#include "base/thread.h"

namespace collectives::detail {

/// A Watch on the oldest flight, which begins anew when that starts on the GPU or gives way to the next.
class Watchdog::HeadWatch {
 public:
  explicit HeadWatch(Team& team) : team_(team) {}

  void poll(const Head& head, Milliseconds timeout) {
    if (!watch_ || head.number != number_ || head.started != started_) {
      watch_.emplace(team_, head.call, head.started ? timeout : no_timeout);
      watch_->follow_stream();
      number_ = head.number;
      started_ = head.started;
      since_ = Clock::now();
    }
    // A rank that only sends may have finished and exited before the call has started here.
    const bool may_need_nobody =
        head.awaited.empty() && (has_root(head.call.kind) || is_transfer(head.call.kind));
    if (head.started || !may_need_nobody) watch_->poll(head.awaited);
  }
  /// After poll(), for a thread that is held up.
  void check_stream(Milliseconds timeout) {
    if (!started_) check_own_stream(*watch_, since_, timeout);
  }
  void rest() { watch_.reset(); }

 private:
  Team& team_;
  std::optional<Watch> watch_;
  std::uint64_t number_ = 0;
  bool started_ = false;
  TimePoint since_{};
};

Watchdog::Watchdog(const Cuda& cuda, int device, Team& team, NcclCommunicator& communicator,
                   Milliseconds exit_timeout)
    : cuda_(cuda),
      device_(device),
      team_(team),
      communicator_(communicator),
      checker_(team),
      subscription_(team.subscribe([this] { wake(); })),
      thread_(start_thread("coll-watchdog", [this] { run(); })) {
  at_exit_.emplace([this, exit_timeout](int status) {
    if (status == 0 && streams_have_drained()) flush(exit_timeout);
  });
}

Watchdog::~Watchdog() {
  at_exit_.reset();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
  if (team_.failed()) step();  // so that no completion is left unfinished
}

void Watchdog::wake() {
  {
    const std::lock_guard lock(mutex_);
    alerted_ = true;
  }
  woken_.notify_one();
}

Flight& Watchdog::prepare(const Watch& watch) {
  if (spare_.empty()) spare_.emplace_back();
  Flight& flight = spare_.front();
  if (!flight.end) {
    flight.start = cuda_.make_event(false);
    flight.end = cuda_.make_event(false);
  }
  flight.call = watch.call();
  flight.timeout = watch.timeout();
  flight.number = submitted_count_ + 1;
  flight.transfers.clear();
  flight.on_landing = nullptr;
  flight.completion = nullptr;
  flight.launched.store(false, std::memory_order_relaxed);
  return flight;
}

void Watchdog::submit() {
  Flight& flight = spare_.front();
  flight.unchecked.store(flight.transfers.size(), std::memory_order_relaxed);
  ++submitted_count_;
  std::unique_lock lock(mutex_);
  submitted_.splice(submitted_.end(), spare_, spare_.begin());
  spare_.splice(spare_.end(), landed_);
  const bool was_dozing = std::exchange(dozing_, false);
  lock.unlock();
  if (was_dozing) wake();
}

void Watchdog::await_clearance(const Flight& flight) {
  if (flight.transfers.empty()) return;
  await_launch(
      [&] {
        const std::lock_guard lock(step_mutex_);
        return !team_.failed() && checker_.allows(flight.transfers);
      },
      flight.timeout);
}

bool Watchdog::follow_last(const std::shared_ptr<Completion>& completion) {
  {
    const std::lock_guard lock(step_mutex_);
    collect();
    if (flying_.empty() || !flying_.back().on_stream) return false;
    if (std::shared_ptr<Completion>& first = flying_.back().completion; first) {
      first->on_finish([completion](const std::exception_ptr& error) { completion->finish(error); });
    } else {
      first = completion;
    }
  }
  if (team_.failed()) step();  // the thread may have ended
  return true;
}

bool Watchdog::streams_have_drained() {
  try {
    const DeviceScope scope(cuda_, device_);
    const std::lock_guard lock(step_mutex_);
    collect();
    return std::ranges::all_of(flying_, [this](const Flight& flight) {
      return flight.launched && (!flight.on_stream || cuda_.has_happened(flight.end));
    });
  } catch (const Error&) {
    return false;
  }
}

void Watchdog::flush(Milliseconds timeout) noexcept {
  if (team_.failed()) return;
  std::vector<int> receiving;
  const auto has_landed_all = [this] {
    const std::lock_guard lock(step_mutex_);
    return flying_.empty();
  };
  const auto await_receivers = [&](Checker::Stage stage, Milliseconds patience) {
    const auto are_there = [&] {
      const std::lock_guard lock(step_mutex_);
      return (receiving = checker_.receivers_before(stage)).empty();
    };
    return await(are_there, timeout, deadline_after(patience));
  };
  try {
    await(has_landed_all, timeout);
    {
      const std::lock_guard lock(step_mutex_);
      checker_.ask_for_receipts();
    }
    if (await_receivers(Checker::started, timeout)) {
      // A running kernel empties NCCL's buffers at once, but its exchange may go on waiting for other ranks.
      await_receivers(Checker::finished, std::chrono::seconds(1));
      return;
    }
    for (int& rank : receiving) rank = team_.world_ranks()[rank];
    team_.plane()->logger().write(
        LogLevel::warn, fmt::format("left {} after waiting {} for world {} to finish its last calls",
                                    team_.label(), format_duration(timeout), format_ranks(receiving)));
  } catch (const std::exception& error) {
    fail(error);  // step() has logged a failure that cut a call short
  }
}

void Watchdog::collect() {
  std::list<Flight> fresh;
  {
    const std::lock_guard lock(mutex_);
    fresh.swap(submitted_);
  }
  for (Flight& flight : fresh) checker_.add(flight);
  flying_.splice(flying_.end(), fresh);
}

void Watchdog::land_finished(std::vector<std::shared_ptr<Completion>>& finished) {
  const DeviceScope scope(cuda_, device_);
  auto end = flying_.begin();
  while (end != flying_.end() && end->launched && end->unchecked == 0 &&
         (!end->on_stream || cuda_.has_happened(end->end))) {
    ++end;
  }
  const bool next_has_started = end != flying_.end() && end->number > started_count_ && has_started(*end);
  // Asked after the events, since an abort or an error also ends a kernel.
  if (!broken_since_ && communicator_.state() == NcclCommunicator::State::broken)
    broken_since_ = Clock::now();
  if (broken_since_ || team_.failed()) return;
  while (flying_.begin() != end) {
    Flight& flight = flying_.front();
    if (flight.on_landing) std::exchange(flight.on_landing, nullptr)();
    if (flight.completion) finished.push_back(std::move(flight.completion));
    if (is_collective(flight.call.kind)) team_.status().finish(flight.call.sequence);
    note_start(flight);
    checker_.advance(Checker::finished, flight);
    landed_count_ = flight.number;
    const std::lock_guard lock(mutex_);
    landed_.splice(landed_.end(), flying_, flying_.begin());
  }
  if (next_has_started && (is_collective(end->call.kind) || end->launched)) note_start(*end);
}

void Watchdog::note_start(const Flight& flight) {
  if (std::exchange(started_count_, flight.number) == flight.number) return;
  if (is_collective(flight.call.kind)) team_.status().start(flight.call.sequence);
  checker_.advance(Checker::started, flight);
}

// This comes before the abort, since an application that waits for its stream alone may exit straight after.
void Watchdog::report_hidden_failure() {
  const auto is_launched = [](const Flight& flight) { return flight.launched.load(); };
  if (!error_ || (!captured_ && std::ranges::none_of(flying_, is_launched))) return;
  if (team_.failure_hidden.exchange(true) || team_.failure_reported) return;
  team_.plane()->logger().write(
      LogLevel::error,
      fmt::format("calls on CUDA streams were cut short, and have no results: {}", message_of(error_)));
}

bool Watchdog::step(bool in_launch) {
  std::vector<std::shared_ptr<Completion>> finished;
  std::vector<std::shared_ptr<Completion>> failed;
  std::exception_ptr error;
  std::unique_lock lock(step_mutex_);
  try {
    collect();
    if (!team_.failed()) checker_.step();
    if (!team_.failed() && !in_launch) land_finished(finished);
  } catch (const std::exception& thrown) {
    fail(thrown);
  }
  if (team_.failed()) {
    // The error is worded for the call that it befell, not for whichever the application makes next.
    if (!error_ && (!flying_.empty() || captured_)) {
      error_ = std::make_exception_ptr(
          team_.error(flying_.empty() ? Signature{.kind = OpKind::synchronize} : flying_.front().call));
    }
    error = error_;
    report_hidden_failure();
    communicator_.close(false);
    for (Flight& flight : flying_) {
      if (flight.completion) failed.push_back(std::move(flight.completion));
    }
  }
  const bool healthy = !broken_since_;
  lock.unlock();
  for (const auto& completion : finished) completion->finish();
  for (const auto& completion : failed) completion->finish(error);
  return healthy;
}

std::optional<Watchdog::Head> Watchdog::head() {
  const std::lock_guard lock(step_mutex_);
  if (flying_.empty()) return std::nullopt;
  const DeviceScope scope(cuda_, device_);
  const Flight& flight = flying_.front();
  Head head{flight.number, flight.call, flight.timeout, has_started(flight), checker_.awaited_by(flight)};
  if (head.awaited.empty() && head.started) {
    // A peer that has made its call and left has sent all that it had to.
    for (const Signature& transfer : flight.transfers) {
      if (!team_.has_departed(transfer.detail) && std::ranges::count(head.awaited, transfer.detail) == 0) {
        head.awaited.push_back(transfer.detail);
      }
    }
  }
  return head;
}

void Watchdog::order_after(std::uint64_t number, Stream stream) {
  const std::lock_guard lock(step_mutex_);
  collect();
  const auto flight = std::ranges::find(flying_, number, &Flight::number);
  if (flight != flying_.end() && flight->on_stream) cuda_.order_after(flight->end, stream);
}

bool Watchdog::await(const std::function<bool()>& done, Milliseconds timeout, TimePoint until) {
  return wait(done, timeout, until, false);
}

void Watchdog::await_launch(const std::function<bool()>& done, Milliseconds timeout) {
  wait(done, timeout, TimePoint::max(), true);
}

bool Watchdog::wait(const std::function<bool()>& done, Milliseconds timeout, TimePoint until,
                    bool in_launch) {
  HeadWatch head_watch(team_);
  for (Pacer pacer(team_);;) {
    const bool had_failed = team_.failed();
    step(in_launch);
    if (had_failed) throw team_.error({.kind = OpKind::synchronize});
    if (done()) return true;
    if (Clock::now() >= until) return false;
    if (!pacer.pause()) continue;
    try {
      // The watchdog's thread keeps the flight's own deadline, unless it is here, in a callback.
      const std::optional<Head> oldest = head();
      if (oldest &&
          (!oldest->started || timeout < oldest->timeout || std::this_thread::get_id() == thread_.get_id())) {
        head_watch.poll(*oldest, timeout);
        head_watch.check_stream(timeout);
      } else {
        head_watch.rest();
      }
    } catch (const std::exception& error) {
      fail(error);
    }
  }
}

void Watchdog::guard(HeadWatch& head_watch) {
  std::unique_lock lock(step_mutex_);
  const std::optional<TimePoint> broken_since = broken_since_;
  lock.unlock();
  if (const std::optional<Head> oldest = head()) {
    head_watch.poll(*oldest, oldest->timeout);
  } else {
    head_watch.rest();
  }
  if (!captured_ && !broken_since) return;
  if (const auto death = team_.find_fatal_departure({.kind = OpKind::exchange}, {}, {})) team_.fail(*death);
  // An error is often the effect of a death, which is given a moment to show.
  if (broken_since && Clock::now() >= *broken_since + ControlPlane::patience) {
    team_.fail(communicator_.failure(team_, ErrorCode::system));
  }
}

void Watchdog::fail(const std::exception& error) {
  if (!team_.failed())
    team_.fail(team_.own_failure(ErrorCode::system, fmt::format("failed: {}", error.what())));
}

void Watchdog::run() {
  // While calls keep coming it looks at this interval, so that the caller never has to wake it. Each look
  // goes through every member, so larger groups look less often.
  const Milliseconds period =
      std::clamp(Milliseconds(team_.size() / 8), Milliseconds(1), ControlPlane::tick_period);
  constexpr Milliseconds idle_before_dozing(200);
  HeadWatch head_watch(team_);
  try {
    cuda_.set_device(device_);
  } catch (const std::exception& error) {
    fail(error);
  }
  std::uint64_t landed_before = 0;
  for (TimePoint busy_at{};;) {
    const bool had_failed = team_.failed();
    step();
    // A flight that is submitted after this finds the failure by itself.
    if (had_failed) return;
    try {
      guard(head_watch);
    } catch (const std::exception& error) {
      fail(error);
    }
    std::unique_lock step_lock(step_mutex_);
    const std::uint64_t landed = landed_count_;
    if (std::exchange(landed_before, landed) != landed || !flying_.empty()) busy_at = Clock::now();
    step_lock.unlock();
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    dozing_ = submitted_.empty() && Clock::now() >= busy_at + idle_before_dozing;
    woken_.wait_for(lock, dozing_ ? ControlPlane::tick_period : period, [this] { return alerted_; });
    alerted_ = false;
  }
}

}  // namespace collectives::detail
