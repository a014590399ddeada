#include "cuda/device_task.h"

#include <utility>

#include "base/thread.h"

namespace collectives::detail {

DeviceTask::DeviceTask(const Cuda& cuda, int device, std::function<void()> body) {
  const auto task =
      std::make_shared<std::packaged_task<void()>>([&cuda, device, body = std::move(body)]() mutable {
        const std::function<void()> once = std::exchange(body, nullptr);
        cuda.set_device(device);
        once();
      });
  result_ = task->get_future();
  thread_ = start_thread("coll-device", [task] { (*task)(); });
}

DeviceTask::~DeviceTask() {
  if (thread_.joinable()) thread_.detach();
}

void DeviceTask::get() {
  thread_.join();
  result_.get();
}

void DeviceTask::wait_for(Milliseconds patience) {
  if (thread_.joinable() && result_.wait_for(patience) == std::future_status::ready) thread_.join();
}

}  // namespace collectives::detail
