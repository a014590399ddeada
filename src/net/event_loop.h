#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"
#include "base/log.h"

namespace collectives::detail {

/// One thread that runs callbacks when descriptors are ready. It keeps Asio out of every other file.
class EventLoop {
 public:
  using Callback = std::function<void()>;

  /// Watches a borrowed descriptor, which must outlive it. Use and destroy it on the loop's thread, or
  /// while that is not running. No callback runs after it is destroyed.
  class Watcher {
   public:
    Watcher(EventLoop& loop, int fd);
    ~Watcher();

    void once_readable(Callback callback);
    void once_writable(Callback callback);

   private:
    struct State;
    std::shared_ptr<State> state_;
  };

  /// Calls back at a given time. Use and destroy it as a Watcher.
  class Timer {
   public:
    explicit Timer(EventLoop& loop);
    ~Timer();

    /// Replaces the callback that is pending, if there is one.
    void once_at(TimePoint time, Callback callback);

   private:
    struct State;
    std::shared_ptr<State> state_;
  };

  /// `logger` gets what a callback throws.
  explicit EventLoop(const Logger& logger = {});
  ~EventLoop();

  /// Starts the thread, which also calls `tick` every `period`.
  void start(Milliseconds period, Callback tick);
  /// Starts the thread. `name` is a literal of at most 15 characters.
  void start(const char* name);
  /// Returns once no callback is running or will run.
  void stop() noexcept;
  /// From any thread.
  void post(Callback callback);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace collectives::detail
