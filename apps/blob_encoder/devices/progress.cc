#include "devices/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace blob {

void Progress::show_on(int descriptor) {
  const std::lock_guard lock(mutex_);
  descriptor_ = descriptor;
}

void Progress::begin(std::string step) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_drawn_, false)) ::dprintf(descriptor_, "\r\033[K");
  step_ = std::move(step);
  expected_ = done_ = percent_ = 0;
}

void Progress::expect(std::size_t units) {
  const std::lock_guard lock(mutex_);
  expected_ += units;
}

void Progress::advance(std::size_t units) {
  using namespace std::chrono_literals;
  const std::lock_guard lock(mutex_);
  done_ += units;
  if (descriptor_ < 0 || done_ == 0 || Clock::now() < next_) return;
  is_drawn_ = ::isatty(descriptor_) != 0;
  next_ = Clock::now() + (is_drawn_ ? 100ms : 5000ms);
  percent_ = std::max(percent_, 100 * done_ / expected_);
  ::dprintf(descriptor_, is_drawn_ ? "\r%s: %zu%%\033[K" : "%s: %zu%%\n", step_.c_str(), percent_);
}

}  // namespace blob
