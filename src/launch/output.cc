#include "launch/output.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>

#include "base/errors.h"
#include "base/thread.h"

namespace collectives::detail {
namespace {

/// A longer line is broken, so that a rank which never ends one cannot fill the launcher's memory.
constexpr std::size_t longest_line = std::size_t{1} << 20;
/// How much of each end of a long output is captured.
constexpr std::size_t kept_bytes = std::size_t{32} << 10;

bool write_whole(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      wait_ready(fd, POLLOUT, deadline_after(longest_timeout));
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

OutputRelay::OutputRelay(OutputMode mode, int first_rank, std::vector<ProcessSpec>& processes) {
  if (mode == OutputMode::inherit) return;
  int rank = first_rank;
  for (ProcessSpec& process : processes) {
    const bool capture = mode == OutputMode::capture;
    process.out = add_pipe(capture ? -1 : STDOUT_FILENO, rank);
    process.err = capture ? process.out : add_pipe(STDERR_FILENO, rank);
    ++rank;
  }
}

OutputRelay::~OutputRelay() { stop(); }

int OutputRelay::add_pipe(int sink, int rank) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("make a pipe for a rank's output");
  write_ends_.emplace_back(ends[1]);
  pipes_.push_back({.source = Fd(ends[0]), .sink = sink, .prefix = fmt::format("[{}] ", rank)});
  return ends[1];
}

void OutputRelay::start() {
  if (pipes_.empty()) return;
  write_ends_.clear();
  stop_event_ = Fd(::eventfd(0, EFD_CLOEXEC));
  if (!stop_event_) throw_errno("make an eventfd");
  thread_ = start_thread("rank-output", [this] { relay(); });
}

void OutputRelay::stop() noexcept {
  if (!thread_.joinable()) return;
  ::eventfd_write(stop_event_.get(), 1);
  finish_thread(thread_);
}

std::vector<std::string> OutputRelay::finish() {
  stop();
  std::vector<std::string> captured;
  for (Pipe& pipe : pipes_) {
    if (pipe.sink >= 0) continue;
    if (pipe.dropped > 0) pipe.text.insert(kept_bytes, fmt::format("\n({} bytes left out)\n", pipe.dropped));
    captured.push_back(std::move(pipe.text));
  }
  return captured;
}

void OutputRelay::relay() {
  std::vector<pollfd> waits(pipes_.size() + 1, {stop_event_.get(), POLLIN, 0});
  while (true) {
    for (std::size_t i = 0; i < pipes_.size(); ++i) waits[i + 1].fd = pipes_[i].source.get();
    const int ready = ::poll(waits.data(), waits.size(), -1);
    if (ready == 1 && waits[0].revents != 0) break;
    for (std::size_t i = 0; ready > 0 && i < pipes_.size(); ++i) {
      if (waits[i + 1].revents != 0) read_from(pipes_[i]);
    }
  }
  for (Pipe& pipe : pipes_) {
    if (pipe.source && pipe.sink >= 0) pass_on_lines(pipe, true);
  }
}

void OutputRelay::read_from(Pipe& pipe) {
  std::array<char, 16384> buffer{};
  const ssize_t size = ::read(pipe.source.get(), buffer.data(), buffer.size());
  if (size > 0) {
    pipe.text.append(buffer.data(), static_cast<std::size_t>(size));
  } else {
    pipe.source = Fd();
  }
  if (pipe.sink >= 0) {
    pass_on_lines(pipe, size <= 0);
  } else if (pipe.text.size() > 2 * kept_bytes) {
    const std::size_t excess = pipe.text.size() - 2 * kept_bytes;
    pipe.text.erase(kept_bytes, excess);
    pipe.dropped += excess;
  }
}

void OutputRelay::pass_on_lines(Pipe& pipe, bool at_end) {
  std::string lines;
  std::string_view rest = pipe.text;
  while (!rest.empty()) {
    const std::size_t end = rest.find('\n');
    if (end == std::string_view::npos && !at_end && rest.size() < longest_line) break;
    lines.append(pipe.prefix).append(rest.substr(0, end)).push_back('\n');
    rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
  }
  pipe.text.erase(0, pipe.text.size() - rest.size());
  // With its pipe closed, the rank learns that the reader is gone just as it would without a prefix.
  if (!write_whole(pipe.sink, lines)) pipe.source = Fd();
}

}  // namespace collectives::detail
