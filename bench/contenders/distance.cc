#include "contenders/distance.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "base/clock.h"
#include "base/errors.h"

namespace collectives::bench {

DistanceMeter::DistanceMeter(const std::string& path, int rank) : rank_(static_cast<std::uint64_t>(rank)) {
  constexpr off_t bytes = 4096;
  const detail::Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (file.get() < 0 || ::ftruncate(file.get(), bytes) != 0) detail::throw_errno("make " + path);
  page_ = detail::Mapping(file, bytes);
}

double DistanceMeter::measure() {
  constexpr int trips = 16;
  const std::atomic_ref ball(*reinterpret_cast<std::uint64_t*>(page_.data()));
  std::array<double, 7> seconds{};
  for (double& taken : seconds) {
    const auto start = detail::Clock::now();
    for (int trip = 0; trip < trips; ++trip, ++trips_) {
      const std::uint64_t my_turn = 2 * trips_ + rank_;
      while (ball.load(std::memory_order_acquire) != my_turn) {
      }
      ball.store(my_turn + 1, std::memory_order_release);
    }
    taken = std::chrono::duration<double>(detail::Clock::now() - start).count() / (2 * trips);
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace collectives::bench
