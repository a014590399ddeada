#include "channels/gloo/gloo_channels.h"

#include <sched.h>

#include <future>

#include "base/errors.h"
#include "base/thread.h"
#include "channels/gloo/gloo_link.h"

namespace collectives::detail {
namespace {

/// Gloo's thread spins on a connection's lock. If it woke and took the core from a caller that held the lock,
/// both would stall for a time slice: an allreduce of 512 KiB took 6 ms, not 0.3. A batch thread does not
/// take the core when it wakes. Gloo's inherits that policy, and blocked signals, from the thread that starts
/// it.
std::shared_ptr<gloo::transport::Device> make_gloo_device(const std::string& local_address) {
  std::packaged_task<std::shared_ptr<gloo::transport::Device>()> make([&] {
    const sched_param none{};
    if (::sched_getscheduler(0) == SCHED_OTHER) ::sched_setscheduler(0, SCHED_BATCH, &none);
    // Left to itself Gloo would bind whatever the host's name resolves to.
    gloo::transport::tcp::attr address;
    address.hostname = local_address;
    return find_gloo()(address);
  });
  auto device = make.get_future();
  start_thread("coll-gloo", [&] { make(); }).join();
  return device.get();
}

class GlooChannels final : public ChannelProvider {
 public:
  ~GlooChannels() override {
    if (!fork_mark_.in_child()) return;
    for (auto& [address, device] : devices_) abandon(std::move(device));
  }

  std::string_view name() const noexcept override { return "gloo"; }

  std::unique_ptr<Channel> open(const Ends& ends) override {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<gloo::transport::Device>& device = devices_[ends.local_address];
    if (!device) device = make_gloo_device(ends.local_address);
    return std::make_unique<MessageChannel>(ends.wake, [&](MessageChannel& channel) {
      return make_gloo_link(*device, channel, ends.rank < ends.peer);
    });
  }

 private:
  ForkMark fork_mark_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<gloo::transport::Device>> devices_;
};

}  // namespace

std::shared_ptr<ChannelProvider> make_gloo_channels() {
  if (const std::string why = why_no_gloo(); !why.empty()) throw Error(ErrorCode::unavailable, why);
  return std::make_shared<GlooChannels>();
}

std::string why_no_gloo() {
  try {
    find_gloo();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace collectives::detail
