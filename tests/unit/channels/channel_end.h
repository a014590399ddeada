// Drives one end of a channel as the library does.
#pragma once

#include <collectives/channel.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <vector>

#include "base/memory.h"

namespace collectives::test {

/// The bytes of a test's stream from `position` on. A byte that is lost, repeated or misplaced shows.
inline std::vector<std::byte> stream_bytes(std::size_t position, std::size_t length) {
  std::vector<std::byte> bytes(length);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>((position++ * 0x9E3779B97F4A7C15) >> 56);
  return bytes;
}

/// Not a std::exception, so that it does not pass for the error of a broken channel.
struct NeverWoken {};

class ChannelEnd {
 public:
  ChannelEnd(std::shared_ptr<ChannelProvider> provider, int rank, int peer)
      : provider_(std::move(provider)),
        channel_(provider_->open({.rank = rank, .peer = peer, .local_address = "127.0.0.1", .wake = [this] {
                                    ::eventfd_write(wakeup_.get(), 1);
                                  }})) {}

  Channel* operator->() const { return channel_.get(); }
  std::size_t bytes_written() const { return written_; }
  std::size_t bytes_read() const { return read_; }

  /// Offers the stream's next bytes in several parts, one of them empty.
  std::size_t write_some(std::size_t most) {
    const std::vector<std::byte> bytes = stream_bytes(written_, most);
    const detail::Bytes all(bytes);
    const std::size_t taken =
        channel_->write(std::array{all.first(most / 3), all.first(0), all.subspan(most / 3)});
    written_ += taken;
    return taken;
  }

  std::size_t read_some(std::size_t most) {
    std::vector<std::byte> bytes(most);
    bytes.resize(channel_->read(bytes));
    if (bytes != stream_bytes(read_, bytes.size())) throw WrongBytes{};
    read_ += bytes.size();
    return bytes.size();
  }

  void write_up_to(std::size_t total) {
    while (written_ < total) {
      if (write_some(std::min(total - written_, piece_bytes)) == 0) sleep(true);
    }
  }

  void read_up_to(std::size_t total) {
    while (read_ < total) {
      if (read_some(std::min(total - read_, piece_bytes)) == 0) sleep(false);
    }
  }

  void flush() {
    while (!channel_->flush()) sleep(true);
  }

  /// Returns whether the channel asked for attention in time. There is no retry to hide a lost wake-up.
  bool sleep_for(bool writing, int milliseconds) {
    const Channel::Readiness ready = channel_->prepare_to_sleep(writing);
    std::array<pollfd, 2> watched = {{{.fd = wakeup_.get(), .events = POLLIN, .revents = 0},
                                      {.fd = ready.descriptor, .events = ready.events, .revents = 0}}};
    const bool was_woken = ::poll(watched.data(), watched.size(), milliseconds) > 0;
    eventfd_t count = 0;
    if (watched[0].revents != 0) ::eventfd_read(wakeup_.get(), &count);
    return was_woken;
  }

  void sleep(bool writing) {
    if (!sleep_for(writing, 30'000)) throw NeverWoken{};
  }

 private:
  struct WrongBytes {};

  static constexpr std::size_t piece_bytes = 100'000;

  detail::Fd wakeup_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::shared_ptr<ChannelProvider> provider_;
  std::unique_ptr<Channel> channel_;
  std::size_t written_ = 0;
  std::size_t read_ = 0;
};

inline void connect_ends(ChannelEnd& first, ChannelEnd& second) {
  const std::string first_address = first->address();
  first->connect(second->address());
  second->connect(first_address);
}

}  // namespace collectives::test
