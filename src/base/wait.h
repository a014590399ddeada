// Spinning, then sleeping.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace collectives::detail {

/// Whether a thread that waits has a core to itself, shares cores with its peers, or also a CPU quota.
enum class Cores { own, shared, rationed };

/// For threads that outnumber their cores or their CPU quota if `crowded`. It may read files, so call it
/// ahead of the waits.
Cores cores_when(bool crowded);

/// The busy part of a wait. It spins while a peer on another core is likely to answer, and then yields,
/// in case the peer needs this core. It allocates nothing.
class Backoff {
 public:
  /// A few microseconds, about what going through the scheduler costs: for a wait that polls memory, and for
  /// one that makes a system call.
  static constexpr unsigned spins_on_memory = 256;
  static constexpr unsigned spins_on_sockets = 32;

  explicit Backoff(Cores cores, unsigned spins = spins_on_memory) noexcept
      : first_spins_(cores == Cores::own ? spins : 0), spins_(first_spins_), cores_(cores) {}

  /// Starts again, because the wait has got somewhere.
  void reset() noexcept {
    spins_ = first_spins_;
    give_up_ = {};
  }

  /// Waits a moment. Returns false once it is time to sleep.
  bool pause() noexcept {
    if (spins_ == 0) return yield();
    --spins_;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb" ::: "memory");
#endif
    return true;
  }

 private:
  bool yield() noexcept;

  unsigned first_spins_;
  unsigned spins_;
  Cores cores_;
  TimePoint give_up_{};
};

/// Lets threads or processes sleep until someone has changed what they wait for. All zero bytes are a
/// valid one, so it can lie in fresh shared memory.
///
/// The sleeper calls arm(), looks at its condition again, and calls sleep(). The waker changes the
/// condition and calls ring(). Each puts a full fence between its write and its read, so either the
/// sleeper sees the change or the waker sees the sleeper.
class Doorbell {
 public:
  std::uint32_t arm() noexcept {
    const std::uint32_t ticket = word_.fetch_or(armed, std::memory_order_relaxed) | armed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ticket;
  }
  /// Returns at once if the bell has rung since `ticket` was taken, and may return early.
  void sleep(std::uint32_t ticket, Milliseconds at_most) noexcept;

  /// Makes no system call unless someone is asleep.
  void ring() noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    std::uint32_t word = word_.load(std::memory_order_relaxed);
    if ((word & armed) != 0 && word_.compare_exchange_strong(word, word + 1, std::memory_order_relaxed))
      wake();
  }

 private:
  static constexpr std::uint32_t armed = 1;  // the bits above it count rings

  void wake() noexcept;

  std::atomic<std::uint32_t> word_{0};
};

}  // namespace collectives::detail
