#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "net/connection.h"
#include "net/event_loop.h"

namespace collectives::detail {

/// The control plane's stream to and from one other rank. It queues what is sent before it has connected. On
/// a Unix socket it can carry descriptors, and the peer's process is watched as well as the socket. One
/// thread at a time uses it.
class Link {
 public:
  enum class End { none, process_ended, connection_failed };

  /// On the loop's thread, as are receive(), close() and the callbacks, which say that receive() or flush()
  /// has work. They are called without any lock.
  void attach(EventLoop& loop, Connection connection, bool is_local,
              std::function<void(bool has_exited)> on_readable, std::function<void()> on_writable);
  bool is_connected() const noexcept { return static_cast<bool>(connection_); }
  bool is_closed() const noexcept { return is_closed_; }
  int socket() const noexcept { return connection_.fd(); }

  /// `fd` is duplicated.
  void queue(std::string_view frame, int fd = -1);
  /// Writes until the socket is full. Never waits.
  void flush();
  /// Sends the frame, or else sees to it that the peer will never find a clean end of the stream.
  void send_or_spoil(std::string_view frame);
  /// Whether something would be lost if the process ended now.
  bool has_backlog() const;
  /// For the callback that says that the socket has room.
  void resume();

  /// Appends what has arrived to `inbox`, all of it if the peer has exited.
  End receive(bool has_exited);
  /// Makes receive() say that the connection has failed.
  void give_up() noexcept { was_given_up_ = true; }
  void close(End why);

  std::string inbox;
  std::deque<Fd> inbox_fds;

 private:
  struct Outgoing {
    std::string bytes;
    Fd fd;
    std::size_t sent = 0;
  };

  void reset_when_closed() const;
  std::size_t read(std::span<char> into);
  std::size_t write(std::string_view bytes, int fd);

  EventLoop* loop_ = nullptr;
  bool is_local_ = false;
  bool is_closed_ = false;
  bool was_given_up_ = false;
  bool awaits_room_ = false;
  bool is_write_broken_ = false;
  std::function<void(bool)> on_readable_;
  std::function<void()> on_writable_;
  Connection connection_;
  Fd process_;
  std::optional<EventLoop::Watcher> socket_watcher_;
  std::optional<EventLoop::Watcher> process_watcher_;
  std::deque<Outgoing> outbox_;
};

}  // namespace collectives::detail
