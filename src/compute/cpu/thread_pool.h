// The threads that share a CPU operation.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "base/fork.h"
#include "base/wait.h"

namespace collectives::detail {

/// The caller works too, and waits only for helpers that have joined in. So a helper that is asleep, has no
/// core, or was left behind by fork() costs nothing but its share.
class ThreadPool {
 public:
  /// `threads` includes the caller. 0 is one for each core that the process may use.
  explicit ThreadPool(std::size_t threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  std::size_t threads() const noexcept { return shares_.size(); }

  /// Calls body(first, last) on runs of at most `grain` that make up 0 to `count`, all in IEEE arithmetic
  /// whatever mode the caller is in. `body` may not throw. While one caller has the helpers, others work
  /// alone.
  template <class Body>
  void for_each(std::size_t count, std::size_t grain, const Body& body) noexcept {
    run({count, grain, &body, [](const void* erased, std::size_t first, std::size_t last) {
           (*static_cast<const Body*>(erased))(first, last);
         }});
  }

 private:
  struct Job {
    std::size_t count = 0;
    std::size_t grain = 1;
    const void* body = nullptr;
    void (*call)(const void*, std::size_t, std::size_t) = nullptr;
  };
  /// A thread takes from its own share first, so that it streams through adjacent memory.
  struct alignas(128) Share {
    std::atomic<std::size_t> next{0};
    std::size_t end = 0;
  };

  // The fields of gate_. Opening it releases job_ and shares_ to the helpers that enter, and leaving releases
  // their results to the caller.
  static constexpr std::uint64_t helpers_inside = (1U << 20) - 1;
  static constexpr std::uint64_t is_open = 1U << 20;
  static constexpr std::uint64_t is_stopping = 1U << 21;
  static constexpr std::uint64_t job_number_unit = 1U << 22;

  void run(const Job& job) noexcept;
  void work(std::size_t thread) noexcept;
  void help(std::size_t thread) noexcept;
  void stop() noexcept;
  template <class Condition>
  void await(Doorbell& bell, const Condition& condition) const noexcept;

  alignas(128) std::atomic<std::uint64_t> gate_{0};
  Job job_;
  Doorbell opened_;
  Doorbell emptied_;
  alignas(128) std::atomic<bool> taken_{false};
  alignas(128) std::vector<Share> shares_;
  Cores cores_;
  ForkMark mark_;
  std::shared_ptr<std::vector<std::thread>> helpers_ = std::make_shared<std::vector<std::thread>>();
};

}  // namespace collectives::detail
