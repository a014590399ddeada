#include "channels/gloo/gloo_courier.h"

#include <condition_variable>

#include "base/thread.h"

namespace collectives::detail {
namespace {

class GlooCourier final : public Courier {
 public:
  GlooCourier(GlooContext& context, Team& team, int peer, std::function<void()> on_news)
      : context_(context), team_(team), peer_(peer), on_news_(std::move(on_news)) {}
  ~GlooCourier() override { cancel(); }

  void start(const Job& job) override {
    if (!queue_) queue_ = std::make_unique<GlooQueue>(context_, team_);
    queue_->post(peer_, std::uint64_t{job.id} + 1, job.bytes, job.is_send);  // slot 0 is the collectives'
    const std::lock_guard lock(mutex_);
    jobs_.push_back(job);
    if (!thread_.joinable()) thread_ = start_thread("coll-courier", [this] { run(); });
    changed_.notify_one();
  }

  std::size_t moved() const noexcept override { return moved_; }

  void check() override {
    const std::lock_guard lock(mutex_);
    if (breakage_) std::rethrow_exception(breakage_);
  }

  void cancel() noexcept override {
    if (!queue_) return;
    {
      const std::lock_guard lock(mutex_);
      cancelled_ = true;
    }
    changed_.notify_one();
    queue_->interrupt();
    finish_thread(thread_);
    queue_->cancel();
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
        bytes = queue_->wait_next();
      } catch (const BrokenLink&) {
        lock.lock();
        breakage_ = std::current_exception();
        return on_news_();
      }
      moved_ += bytes;
      const bool done = job.moved->fetch_add(bytes, std::memory_order_release) + bytes == job.bytes.size();
      if (done) on_news_();
      lock.lock();
      if (done) jobs_.pop_front();
    }
  }

  GlooContext& context_;
  Team& team_;
  int peer_;
  std::unique_ptr<GlooQueue> queue_;
  std::atomic<std::size_t> moved_{0};
  std::function<void()> on_news_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  std::exception_ptr breakage_;
  bool cancelled_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Courier> make_gloo_courier(GlooContext& context, Team& team, int peer,
                                           std::function<void()> on_news) {
  return std::make_unique<GlooCourier>(context, team, peer, std::move(on_news));
}

}  // namespace collectives::detail
