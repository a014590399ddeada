#include "control/link.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/wire.h"

namespace collectives::detail {
namespace {

struct Header {
  std::uint64_t team;
  std::uint64_t topic;
  std::uint32_t length;
  MessageKind kind;
  std::uint16_t has_fd;
};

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

ssize_t send_with_fd(int socket, std::string& bytes, int fd) {
  Packet packet(bytes.data(), bytes.size());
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
  ucred peer{};
  socklen_t length = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.pid <= 0) return {};
  return Fd::make_private(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0)));
}

}  // namespace

Link::Link(EventLoop& loop, Fd socket, bool local, Handlers handlers)
    : loop_(loop),
      handlers_(std::move(handlers)),
      socket_(std::move(socket)),
      process_(local ? open_peer_process(socket_.get()) : Fd()),
      socket_watcher_(loop, socket_.get()) {
  socket_watcher_.once_readable([this] { on_readable(); });
  if (process_) {
    process_watcher_.emplace(loop, process_.get()).once_readable([this] {
      receive();
      close();
    });
  }
}

void Link::on_readable() {
  if (receive()) {
    socket_watcher_.once_readable([this] { on_readable(); });
  } else {
    close();
  }
}

bool Link::receive() {
  std::array<char, 16384> buffer;
  while (!closed_) {
    Packet packet(buffer.data(), buffer.size());
    packet.use_control();
    const ssize_t got = ::recvmsg(socket_.get(), &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    int fd = -1;
    const cmsghdr* item = CMSG_FIRSTHDR(&packet.header);
    if (item != nullptr) std::memcpy(&fd, CMSG_DATA(item), sizeof fd);
    // When we are out of descriptors the message still arrives, with an empty one.
    if (item != nullptr || (packet.header.msg_flags & MSG_CTRUNC) != 0) {
      inbox_fds_.push_back(Fd::make_private(fd));
    }
    inbox_.append(buffer.data(), static_cast<std::size_t>(got));
    deliver();
  }
  return false;
}

void Link::deliver() {
  while (inbox_.size() >= sizeof(Header)) {
    const auto header = WireReader(inbox_).get<Header>();
    if (inbox_.size() < sizeof header + header.length) return;
    Message message{.envelope = {header.kind, header.team, header.topic},
                    .body = inbox_.substr(sizeof header, header.length)};
    inbox_.erase(0, sizeof header + header.length);
    if (header.has_fd != 0 && !inbox_fds_.empty()) {
      message.fd = std::move(inbox_fds_.front());
      inbox_fds_.pop_front();
    }
    handlers_.on_message(std::move(message));
  }
}

void Link::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    outbox_.clear();
  }
  handlers_.on_closed();
}

void Link::send(const Envelope& envelope, std::string_view body, int fd) {
  Outgoing message{.bytes = encode(Header{.team = envelope.team,
                                          .topic = envelope.topic,
                                          .length = static_cast<std::uint32_t>(body.size()),
                                          .kind = envelope.kind,
                                          .has_fd = fd >= 0}),
                   .fd = fd >= 0 ? Fd::make_private(::fcntl(fd, F_DUPFD_CLOEXEC, 0)) : Fd()};
  if (fd >= 0 && !message.fd) throw_errno("pass a descriptor to another rank");
  message.bytes += body;
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  outbox_.push_back(std::move(message));
  if (outbox_.size() == 1) flush();
}

void Link::flush() {
  while (!outbox_.empty()) {
    Outgoing& next = outbox_.front();
    const ssize_t sent = send_with_fd(socket_.get(), next.bytes, next.fd.get());
    if (sent < 0 && (errno == EAGAIN || errno == ETOOMANYREFS || errno == ENOBUFS || errno == ENOMEM)) {
      return loop_.post([this] {
        socket_watcher_.once_writable([this] {
          const std::lock_guard lock(mutex_);
          flush();
        });
      });
    }
    if (sent < 0) return outbox_.clear();  // the peer is gone, which the reading side reports
    next.fd = {};
    next.bytes.erase(0, static_cast<std::size_t>(sent));
    if (next.bytes.empty()) outbox_.pop_front();
  }
}

bool Link::is_closed() {
  const std::lock_guard lock(mutex_);
  return closed_;
}

bool Link::has_backlog() {
  const std::lock_guard lock(mutex_);
  return !outbox_.empty();
}

}  // namespace collectives::detail
