#include "compute/cpu/thread_pool.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "algorithms/reduce/float_mode.h"
#include "base/limits.h"
#include "base/thread.h"

namespace collectives::detail {

ThreadPool::ThreadPool(std::size_t threads)
    : shares_(threads > 0 ? threads : static_cast<std::size_t>(usable_cores())),
      cores_(cores_when(std::cmp_greater(threads, usable_cores()))) {
  helpers_->reserve(shares_.size() - 1);
  try {
    for (std::size_t thread = 1; thread < shares_.size(); ++thread) {
      helpers_->push_back(start_thread("coll-compute", [this, thread] { help(thread); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (mark_.in_child()) {
    abandon(std::move(helpers_));
  } else {
    stop();
  }
}

void ThreadPool::stop() noexcept {
  gate_.fetch_or(is_stopping, std::memory_order_relaxed);
  opened_.ring();
  for (std::thread& helper : *helpers_) helper.join();
}

template <class Condition>
void ThreadPool::await(Doorbell& bell, const Condition& condition) const noexcept {
  for (Backoff backoff(cores_); !condition();) {
    if (backoff.pause()) continue;
    const std::uint32_t ticket = bell.arm();
    if (condition()) return;
    bell.sleep(ticket, std::chrono::hours(1));
  }
}

void ThreadPool::run(const Job& job) noexcept {
  std::optional<DefaultFloatMode> mode;
  if (!DefaultFloatMode::is_set()) mode.emplace();

  if (job.count <= job.grain || threads() == 1 || taken_.exchange(true, std::memory_order_acquire)) {
    for (std::size_t first = 0; first < job.count; first += job.grain) {
      job.call(job.body, first, std::min(first + job.grain, job.count));
    }
    return;
  }
  job_ = job;
  for (std::size_t thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(job.count * thread / threads(), std::memory_order_relaxed);
    shares_[thread].end = job.count * (thread + 1) / threads();
  }
  gate_.fetch_add(job_number_unit + is_open, std::memory_order_release);
  opened_.ring();
  work(0);
  gate_.fetch_sub(is_open, std::memory_order_relaxed);
  await(emptied_, [this] { return (gate_.load(std::memory_order_acquire) & helpers_inside) == 0; });
  taken_.store(false, std::memory_order_release);
}

void ThreadPool::work(std::size_t thread) noexcept {
  const Job job = job_;
  for (std::size_t step = 0; step < threads(); ++step) {
    Share& share = shares_[(thread + step) % threads()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const std::size_t first = share.next.fetch_add(job.grain, std::memory_order_relaxed);
      if (first < share.end) job.call(job.body, first, std::min(first + job.grain, share.end));
    }
  }
}

void ThreadPool::help(std::size_t thread) noexcept {
  const DefaultFloatMode mode;
  for (std::uint64_t last_seen = 0;;) {
    std::uint64_t gate = 0;
    await(opened_, [&] {
      gate = gate_.load(std::memory_order_relaxed);
      return (gate & is_stopping) != 0 || gate / job_number_unit != last_seen;
    });
    if ((gate & is_stopping) != 0) return;
    while ((gate & is_open) != 0 && !gate_.compare_exchange_weak(gate, gate + 1, std::memory_order_acquire)) {
    }
    last_seen = gate / job_number_unit;
    if ((gate & is_open) == 0) continue;
    work(thread);
    gate_.fetch_sub(1, std::memory_order_release);
    emptied_.ring();
  }
}

}  // namespace collectives::detail
