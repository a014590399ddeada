#include "net/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/errors.h"
#include "base/log.h"
#include "base/thread.h"

namespace collectives::detail {

namespace asio = boost::asio;
using Descriptor = asio::posix::stream_descriptor;

struct EventLoop::State {
  asio::io_context context{1};
  asio::steady_timer timer{context};
  Milliseconds period{};
  Callback tick;
  Logger logger;
  std::thread thread;

  void schedule_tick() {
    timer.expires_after(period);
    timer.async_wait([this](const boost::system::error_code&) {
      schedule_tick();
      tick();
    });
  }

  void run(const char* name) {
    const auto keep_running = asio::make_work_guard(context);
    while (!context.stopped()) {
      try {
        context.run();
      } catch (const std::exception& error) {
        logger.write(LogLevel::error, fmt::format("in the thread {}: {}", name, error.what()));
      }
    }
  }
};

struct EventLoop::Watcher::State : std::enable_shared_from_this<State> {
  explicit State(asio::io_context& context) : descriptor(context) {}

  void once(Descriptor::wait_type event, Callback callback) {
    // A wait that has already succeeded cannot be cancelled, so the handler checks that we still exist.
    descriptor.async_wait(
        event, [alive = weak_from_this(), callback = std::move(callback)](const boost::system::error_code&) {
          if (!alive.expired()) callback();
        });
  }

  Descriptor descriptor;
};

EventLoop::Watcher::Watcher(EventLoop& loop, int fd) : state_(std::make_shared<State>(loop.state_->context)) {
  boost::system::error_code error;
  if (state_->descriptor.assign(fd, error)) throw_errno("watch a descriptor", error.value());
}

EventLoop::Watcher::~Watcher() { state_->descriptor.release(); }

void EventLoop::Watcher::once_readable(Callback callback) {
  state_->once(Descriptor::wait_read, std::move(callback));
}

void EventLoop::Watcher::once_writable(Callback callback) {
  state_->once(Descriptor::wait_write, std::move(callback));
}

struct EventLoop::Timer::State {
  explicit State(asio::io_context& context) : timer(context) {}

  asio::steady_timer timer;
  std::uint64_t latest_wait = 0;
};

EventLoop::Timer::Timer(EventLoop& loop) : state_(std::make_shared<State>(loop.state_->context)) {}

EventLoop::Timer::~Timer() = default;

void EventLoop::Timer::once_at(TimePoint time, Callback callback) {
  state_->timer.expires_at(time);
  // A wait that has already expired cannot be cancelled, so the handler checks that it is the latest.
  state_->timer.async_wait([weak = std::weak_ptr(state_), wait = ++state_->latest_wait,
                            callback = std::move(callback)](const boost::system::error_code&) {
    if (const auto state = weak.lock(); state && state->latest_wait == wait) callback();
  });
}

EventLoop::EventLoop(const Logger& logger) {
  try {
    state_ = std::make_unique<State>();
    state_->logger = logger;
  } catch (const boost::system::system_error& error) {
    throw_errno("make an event loop", error.code().value());
  }
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::start(Milliseconds period, Callback tick) {
  state_->period = period;
  state_->tick = std::move(tick);
  state_->schedule_tick();
  start("coll-control");
}

void EventLoop::start(const char* name) {
  state_->thread = start_thread(name, [state = state_.get(), name] { state->run(name); });
}

void EventLoop::stop() noexcept {
  state_->context.stop();
  finish_thread(state_->thread);
}

void EventLoop::post(Callback callback) { asio::post(state_->context, std::move(callback)); }

}  // namespace collectives::detail
