#include "control/link.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/errors.h"
#include "net/socket.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

/// One buffer of bytes, with room for one descriptor.
struct Packet {
  Packet(char* data, std::size_t size) : bytes{.iov_base = data, .iov_len = size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
  }
  void use_control() {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec bytes;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

ssize_t send_with_fd(int socket, std::string_view bytes, int fd) {
  Packet packet(const_cast<char*>(bytes.data()), bytes.size());
  if (fd >= 0) {
    packet.use_control();
    cmsghdr* item = CMSG_FIRSTHDR(&packet.header);
    item->cmsg_level = SOL_SOCKET;
    item->cmsg_type = SCM_RIGHTS;
    item->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(item), &fd, sizeof fd);
  }
  return ::sendmsg(socket, &packet.header, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/// Empty where the kernel has no pidfds or the peer is in another PID namespace. Forked children
/// close the socket, so it alone is enough for all but those made by a raw clone().
Fd open_peer_process(int socket) {
  const int pid = peer_pid(socket);
  return pid <= 0 ? Fd() : Fd::make_private(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
}

}  // namespace

void Link::attach(EventLoop& loop, Connection connection, bool is_local,
                  std::function<void(bool)> on_readable, std::function<void()> on_writable) {
  loop_ = &loop;
  is_local_ = is_local;
  on_readable_ = std::move(on_readable);
  on_writable_ = std::move(on_writable);
  connection_ = std::move(connection);
  socket_watcher_.emplace(loop, socket()).once_readable([this] { on_readable_(false); });
  if (is_local) process_ = open_peer_process(socket());
  if (process_) process_watcher_.emplace(loop, process_.get()).once_readable([this] { on_readable_(true); });
}

Link::End Link::receive(bool has_exited) {
  std::array<char, 16384> buffer;  // a whole TLS record, so that none is left where poll() does not see it
  try {
    // Other links get their turn before this one is read again.
    for (int reads = 0; has_exited || reads < 64; ++reads) {
      const std::size_t got = read(buffer);
      if (got == 0) break;
      inbox.append(buffer.data(), got);
    }
  } catch (const Error& error) {
    // A reset or a timeout may be the network's doing.
    // A write that failed has taken the error, and leaves the reader an end of stream.
    return is_local_ || (error.what() == end_of_stream && !is_write_broken_) ? End::process_ended
                                                                             : End::connection_failed;
  }
  if (has_exited) return End::process_ended;
  if (was_given_up_) return End::connection_failed;
  socket_watcher_->once_readable([this] { on_readable_(false); });
  return End::none;
}

std::size_t Link::read(std::span<char> into) {
  if (!is_local_) return connection_.read(std::as_writable_bytes(into));
  Packet packet(into.data(), into.size());
  packet.use_control();
  const ssize_t got = ::recvmsg(socket(), &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got < 0 && errno == EAGAIN) return 0;
  if (got <= 0) throw Error(ErrorCode::peer_lost, std::string(end_of_stream));
  int fd = -1;
  const cmsghdr* item = CMSG_FIRSTHDR(&packet.header);
  if (item != nullptr) std::memcpy(&fd, CMSG_DATA(item), sizeof fd);
  // When this process is out of descriptors the message still arrives, with an empty one.
  if (item != nullptr || (packet.header.msg_flags & MSG_CTRUNC) != 0)
    inbox_fds.push_back(Fd::make_private(fd));
  return static_cast<std::size_t>(got);
}

void Link::reset_when_closed() const {
  const linger reset{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
}

void Link::send_or_spoil(std::string_view frame) {
  if (!is_connected()) return;
  queue(frame);
  flush();
  if (awaits_room_ || is_write_broken_) reset_when_closed();
}

void Link::close(End why) {
  // The peer would take a clean end of the stream for this rank's death.
  if (why == End::connection_failed) reset_when_closed();
  is_closed_ = true;
  awaits_room_ = false;
  outbox_.clear();
  socket_watcher_.reset();
  process_watcher_.reset();
  connection_ = {};
  process_ = {};
}

void Link::queue(std::string_view frame, int fd) {
  if (is_closed_ || is_write_broken_) return;
  Fd copy = fd >= 0 ? Fd::make_private(::fcntl(fd, F_DUPFD_CLOEXEC, 0)) : Fd();
  if (fd >= 0 && !copy) throw_errno("pass a descriptor to another rank");
  if (copy || outbox_.empty() || outbox_.back().sent != 0) outbox_.push_back({{}, std::move(copy)});
  outbox_.back().bytes += frame;
}

std::size_t Link::write(std::string_view bytes, int fd) {
  if (!is_local_) return connection_.write(bytes);
  const ssize_t sent = send_with_fd(socket(), bytes, fd);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (errno == EAGAIN || errno == ETOOMANYREFS || errno == ENOBUFS || errno == ENOMEM) return 0;
  throw_errno("write to a socket");
}

void Link::flush() {
  if (!connection_ || awaits_room_ || is_write_broken_) return;
  try {
    while (!outbox_.empty()) {
      Outgoing& next = outbox_.front();
      const std::size_t sent = write(std::string_view(next.bytes).substr(next.sent), next.fd.get());
      if (sent == 0) break;
      next.fd = {};
      next.sent += sent;
      if (next.sent == next.bytes.size()) outbox_.pop_front();
    }
    if (outbox_.empty() && connection_.flush()) return;
  } catch (const Error&) {
    is_write_broken_ = true;  // the reading side reports it
    return outbox_.clear();
  }
  awaits_room_ = true;
  loop_->post([this] {
    if (socket_watcher_) socket_watcher_->once_writable(on_writable_);
  });
}

bool Link::has_backlog() const {
  return !outbox_.empty() || awaits_room_ || (!is_local_ && is_connected() && has_unsent_bytes(socket()));
}

void Link::resume() {
  awaits_room_ = false;
  flush();
}

}  // namespace collectives::detail
