// The start and end of a control plane: linking every pair of ranks, and sharing the host's status page.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <thread>

#include "base/errors.h"
#include "base/text.h"
#include "control/control_plane.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// Has the kernel close a link whose host has been unreachable for about `timeout`, which ends even a
/// wait with no deadline. A stopped process is not affected, since its kernel still answers.
void close_when_cut_off(int socket, Milliseconds timeout) {
  using std::chrono::seconds;
  const auto limit = std::clamp<Milliseconds>(timeout, seconds(5), seconds(300)) + seconds(5);
  const auto set = [socket](int level, int option, int value) {
    ::setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(limit / seconds(2)));
  set(IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(limit / seconds(10)));
  // Keepalive probes are sent only while nothing else is unacknowledged. This limit covers both cases.
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit.count()));
}

[[noreturn]] void throw_unreachable(const Admission& world, int other, const Error& error) {
  throw Error(ErrorCode::peer_lost,
              fmt::format("init() cannot reach {}: {}", describe_process(world.members, other), error.what()),
              {other});
}

}  // namespace

ControlPlane::ControlPlane(Admission admission, Config config)
    : world_(std::move(admission)), config_(std::move(config)), peers_(world_.members.size()) {
  for (int other = 0; other < size(); ++other) {
    if (is_local(other)) peers_[other].row = local_count_++;
  }
  try {
    link_up();
  } catch (...) {
    loop_.stop();
    throw;
  }
}

ControlPlane::~ControlPlane() {
  // Last words tell the others that this rank left in good order, but a stopped peer must not keep us.
  const TimePoint deadline = deadline_after(std::chrono::seconds(1));
  for (Peer& peer : peers_) {
    while (peer.link && peer.link->has_backlog() && Clock::now() < deadline) {
      std::this_thread::sleep_for(Milliseconds(1));
    }
  }
  loop_.stop();
}

void ControlPlane::link_up() {
  const TimePoint deadline = deadline_after(config_.timeout);
  const bool makes_page = peers_[rank()].row == 0;
  if (makes_page) page_file_ = make_memory_file(StatusPage::bytes_for(local_count_));
  if (size() > 1) {
    doorman_.emplace(loop_, world_, [this](int from, Purpose purpose, Fd socket) {
      if (purpose.team == 0) return add_link(from, std::move(socket));
      on_message(from,
                 {.envelope = {MessageKind::mail, purpose.team, purpose.topic}, .fd = std::move(socket)});
    });
    for (int other = 0; other < rank(); ++other) {
      try {
        add_link(other, doorman_->dial(other, is_local(other), {}, deadline));
      } catch (const Error& error) {
        throw_unreachable(world_, other, error);
      }
    }
    loop_.start(tick_period, [this] { tick(); });
    await_links(deadline);
  }
  const std::lock_guard lock(mutex_);
  page_ = StatusPage(page_file_, local_count_);
  page_file_ = {};
}

void ControlPlane::add_link(int other, Fd socket) {
  if (!is_local(other)) close_when_cut_off(socket.get(), config_.timeout);
  const std::lock_guard lock(mutex_);
  if (peers_[other].link) return;
  const auto on_closed = [this, other] {
    const std::lock_guard closed_lock(mutex_);
    if (open_) return mark_gone(other);
    held_.emplace_back(other, std::nullopt);
  };
  peers_[other].link = std::make_unique<Link>(
      loop_, std::move(socket), is_local(other),
      Link::Handlers{[this, other](Message message) { on_message(other, std::move(message)); }, on_closed});
  if (peers_[rank()].row == 0 && is_local(other)) {
    send(other, {.kind = MessageKind::status_page}, {}, page_file_.get());
  }
  changed_.notify_all();
}

void ControlPlane::await_links(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  const auto missing = [this] {
    std::vector<int> ranks;
    for (int other = 0; other < size(); ++other) {
      if (other != rank() && (!peers_[other].link || (peers_[other].row == 0 && !page_file_))) {
        ranks.push_back(other);
      }
    }
    return ranks;
  };
  while (!changed_.wait_for(lock, patience / 2, [&] { return missing().empty(); })) {
    const std::vector<int> late = missing();
    if (Clock::now() >= deadline) {
      throw Error(ErrorCode::timeout,
                  fmt::format("init() timed out after {}: world {} joined, but did not connect to rank {}",
                              format_duration(config_.timeout), format_ranks(late), rank()),
                  late);
    }
    // A rank that died before it linked up shows only in that nobody listens at its address.
    for (const int other : late) {
      lock.unlock();
      try {
        const Member& peer = world_.members[other];
        is_local(other) ? connect_local(peer.local_socket, deadline)
                        : connect_tcp(peer.addresses.front(), peer.port, deadline);
        lock.lock();
      } catch (const Error& error) {
        lock.lock();
        // It may have linked up and left in the meantime.
        if (!changed_.wait_for(lock, patience / 2,
                               [&] { return std::ranges::count(missing(), other) == 0; })) {
          throw_unreachable(world_, other, error);
        }
      }
    }
  }
}

}  // namespace collectives::detail
