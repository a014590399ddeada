#include <fmt/core.h>
#include <unistd.h>

#include "base/thread.h"
#include "models/files/hub.h"

namespace collectives::detail {
namespace {

class ProgressBar {
 public:
  explicit ProgressBar(int fd) : fd_(fd), terminal_(::isatty(fd) != 0) {}

  void operator()(const DownloadProgress& progress) {
    const bool done = progress.bytes == progress.total;
    const double share = done ? 1 : static_cast<double>(progress.bytes) / static_cast<double>(progress.total);
    const int step = static_cast<int>(share * (terminal_ ? 200 : 4));
    // In a log, a small file deserves one line.
    const bool brief = !terminal_ && progress.total < 10'000'000;
    if (!done && (step == step_ || brief)) return;
    step_ = done ? -1 : step;

    // The line fits 80 columns, because a line that wraps cannot be redrawn.
    const std::string bar(static_cast<std::size_t>(share * 16), '#');
    const std::string line =
        fmt::format("{}{:32.32} [{:-<16}] {:3}% {}{}", terminal_ ? "\r" : "", progress.file, bar,
                    static_cast<int>(share * 100), amounts(progress), done || !terminal_ ? "\n" : "");
    const SigpipeGuard guard;
    [[maybe_unused]] const ssize_t written = ::write(fd_, line.data(), line.size());  // best effort
  }

 private:
  static std::string amounts(const DownloadProgress& progress) {
    const bool small = progress.total < 1'000'000;
    const double unit = small ? 1e3 : 1e6;
    return fmt::format("{:.1f} of {:.1f} {}", static_cast<double>(progress.bytes) / unit,
                       static_cast<double>(progress.total) / unit, small ? "kB" : "MB");
  }

  int fd_;
  bool terminal_;
  int step_ = -1;
};

}  // namespace

ProgressCallback progress_bar(int fd) { return ProgressBar(fd); }

}  // namespace collectives::detail
