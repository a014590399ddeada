#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace blob {

/// Shows how far a step has come, once the run has taken a second. It redraws one line of a terminal, and
/// elsewhere writes a line every 5 seconds. Any threads may use it.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { begin(""); }

  /// It shows nothing until this is called.
  void show_on(int descriptor);
  /// Also clears the terminal's line.
  void begin(std::string step);
  void expect(std::size_t units);
  void advance(std::size_t units);

 private:
  using Clock = std::chrono::steady_clock;

  std::mutex mutex_;
  int descriptor_ = -1;
  std::string step_;
  std::size_t expected_ = 0;
  std::size_t done_ = 0;
  /// It never falls, though more work may come to be expected.
  std::size_t percent_ = 0;
  bool is_drawn_ = false;
  Clock::time_point next_ = Clock::now() + std::chrono::seconds(1);
};

}  // namespace blob
