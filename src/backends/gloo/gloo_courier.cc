#include "backends/gloo/gloo_courier.h"

#include <condition_variable>

#include "core/thread.h"

namespace collectives::detail {
namespace {

class GlooCourier final : public Courier {
 public:
  GlooCourier(GlooContext& context, Team& team, std::function<void()> on_done)
      : queue_(context, team), on_done_(std::move(on_done)) {}
  ~GlooCourier() override { cancel(); }

  void start(const Job& job) override {
    queue_.post(job.peer, std::uint64_t{job.id} + 1, job.bytes, job.is_send);  // slot 0 is the collectives'
    const std::lock_guard lock(mutex_);
    jobs_.push_back(job);
    if (!thread_.joinable()) thread_ = start_thread("coll-courier", [this] { run(); });
    changed_.notify_one();
  }

  void cancel() noexcept override {
    {
      const std::lock_guard lock(mutex_);
      cancelled_ = true;
    }
    changed_.notify_one();
    queue_.interrupt();
    finish_thread(thread_);
    queue_.cancel();
  }

 private:
  // Both ends have posted a job by now, so none can hold up those behind it for long.
  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return cancelled_ || !jobs_.empty(); });
      if (cancelled_) return;
      const Job job = jobs_.front();
      lock.unlock();
      std::size_t bytes = 0;
      try {
        bytes = queue_.wait_next();
      } catch (const BrokenLink&) {
        return;  // the job never ends, and whoever waits for it learns why from the control plane
      }
      const bool done = job.moved->fetch_add(bytes, std::memory_order_release) + bytes == job.bytes.size();
      if (done) on_done_();
      lock.lock();
      if (done) jobs_.pop_front();
    }
  }

  GlooQueue queue_;
  std::function<void()> on_done_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool cancelled_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Courier> make_gloo_courier(GlooContext& context, Team& team, std::function<void()> on_done) {
  return std::make_unique<GlooCourier>(context, team, std::move(on_done));
}

}  // namespace collectives::detail
