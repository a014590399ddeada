#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "net/event_loop.h"

namespace collectives::detail {

enum class MessageKind : std::uint16_t {
  status_page,  ///< Carries the host's page.
  mail,         ///< For a team's mailbox.
  nudge,        ///< Wakes whoever sleeps in a team.
  left,         ///< The sender dropped a team, having completed `topic` calls.
  failure,      ///< A team failed.
  last_error,   ///< The sender's last call threw this failure. With no body, it has since made another.
  obituary,     ///< The rank `topic`, of the sender's host, died.
  query,        ///< Asks for the receiver's status and for what it knows of silent ranks.
  answer,
  heartbeat,  ///< The sender's status, unasked.
  receipt,    ///< For a heartbeat.
};

struct Envelope {
  MessageKind kind = MessageKind::mail;
  std::uint64_t team = 0;
  std::uint64_t topic = 0;
};

struct Message {
  Envelope envelope{};
  std::string body{};
  Fd fd{};
};

/// An ordered stream of messages to and from one other rank. On a Unix socket they can carry a
/// descriptor, and the peer's process is watched as well as the socket.
class Link {
 public:
  struct Handlers {
    std::function<void(Message)> on_message;
    /// Called once, after every message that the peer sent.
    std::function<void()> on_closed;
  };

  /// Construct it on the loop's thread, or before that starts. The handlers run there.
  Link(EventLoop& loop, Fd socket, bool local, Handlers handlers);

  /// From any thread. Never waits: what the socket cannot take yet is queued.
  void send(const Envelope& envelope, std::string_view body = {}, int fd = -1);
  bool has_backlog();
  /// Whether the stream has ended, so that every message has been delivered.
  bool is_closed();

 private:
  struct Outgoing {
    std::string bytes;
    Fd fd;
  };

  void on_readable();
  /// Delivers what has arrived. Returns false at the end of the stream.
  bool receive();
  void deliver();
  void close();
  /// Writes queued messages until the socket is full, and then waits for room. Needs the lock.
  void flush();

  EventLoop& loop_;
  Handlers handlers_;
  Fd socket_;
  Fd process_;
  EventLoop::Watcher socket_watcher_;
  std::optional<EventLoop::Watcher> process_watcher_;
  std::string inbox_;
  std::deque<Fd> inbox_fds_;

  std::mutex mutex_;
  std::deque<Outgoing> outbox_;
  bool closed_ = false;  // written on the loop's thread, with the lock
};

}  // namespace collectives::detail
