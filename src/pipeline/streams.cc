#include "pipeline/streams.h"

#include <collectives/error.h>

#include <thread>

namespace collectives::detail {

void StageStreams::open(Device device, std::optional<Stream> home) {
  if (device.is_cpu()) return;
  const CudaInstallation& installed = load_cuda();
  if (installed.cuda == nullptr) throw Error(ErrorCode::unavailable, installed.problem);
  const DeviceScope scope(*installed.cuda, device.index());
  if (!home) own_home_ = installed.cuda->make_stream();
  home_ = current_ = home.value_or(own_home_.get());
  for (OwnedStream& stream : lanes_) stream = installed.cuda->make_stream();
  baton_ = installed.cuda->make_event(false);
  device_ = device;
  cuda_ = installed.cuda;
}

std::optional<DeviceScope> StageStreams::enter() const {
  if (cuda_ == nullptr) return std::nullopt;
  return std::optional<DeviceScope>(std::in_place, *cuda_, device_.index());
}

void StageStreams::switch_to(Stream stream) {
  if (cuda_ == nullptr || stream == current_) return;
  order(current_, stream);
  current_ = stream;
}

void StageStreams::join() {
  if (cuda_ == nullptr) return;
  switch_to(home_);
  for (const OwnedStream& stream : lanes_) order(stream.get(), home_);
}

void StageStreams::drain(TimePoint deadline) {
  cuda_->record(baton_, home_);
  while (!cuda_->has_happened(baton_) && Clock::now() < deadline)
    std::this_thread::sleep_for(Milliseconds(1));
}

void StageStreams::order(Stream earlier, Stream later) {
  cuda_->record(baton_, earlier);
  cuda_->order_after(baton_, later);
}

}  // namespace collectives::detail
