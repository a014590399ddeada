#include "bootstrap/store/server.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <future>
#include <list>
#include <map>
#include <mutex>

#include "base/sizes.h"
#include "bootstrap/secret.h"
#include "bootstrap/store/state.h"
#include "net/address.h"
#include "net/connection.h"
#include "net/event_loop.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

constexpr Milliseconds closing_limit = std::chrono::seconds(3);
/// The pause before looking again for room for a connection.
constexpr Milliseconds accept_pause{20};
/// One TLS record. A connection's buffer stays as large as its largest write.
constexpr std::size_t transfer_bytes = 16 * kib;
/// What the store leaves to the rest of its process, and what it takes even so.
constexpr rlim_t spared_descriptors = 128;
constexpr std::size_t least_connections = 8;

struct StoreListener {
  StoreListener(EventLoop& loop, Fd owned) : socket(std::move(owned)), watcher(loop, socket.get()) {}

  Fd socket;
  EventLoop::Watcher watcher;
  bool paused = false;
};

struct StoreConnection {
  StoreConnection(EventLoop& loop, Connection owned) : stream(std::move(owned)), watcher(loop, stream.fd()) {}

  Connection stream;
  EventLoop::Watcher watcher;
  bool secured = false;
  StoreState::Frame unsent;
  std::size_t sent = 0;
};

std::vector<Fd> open_listeners(const StoreServerOptions& options) {
  using Scope = StoreServerOptions::Scope;
  std::vector<Fd> listeners;
  if (options.scope == Scope::local_socket) listeners.push_back(listen_local(options.local_socket));
  if (options.scope == Scope::all_interfaces) listeners.push_back(listen_tcp_everywhere(options.port));
  if (options.scope != Scope::loopback) return listeners;
  listeners.push_back(listen_tcp(loopback_address, options.port));
  try {
    listeners.push_back(listen_tcp("::1", local_port(listeners.front().get())));
  } catch (const Error&) {
    // Best effort: the machine may have no IPv6.
  }
  return listeners;
}

std::optional<TlsKey> make_store_key(const StoreServerOptions& options) {
  if (options.scope == StoreServerOptions::Scope::local_socket) return std::nullopt;
  if (options.secret.empty()) throw_invalid("a store on a TCP port needs a secret");
  return TlsKey(options.secret);
}

JobGuard make_guard(const StoreServerOptions& options) {
  constexpr Milliseconds time_to_connect{50};
  const Milliseconds wait =
      options.waits_for_duplicates ? Retry::longest_pause + time_to_connect : Milliseconds(0);
  return {options.guarded_prefix, this_process(), deadline_after(wait)};
}

/// The kernel hands out the lowest free number, so a duplicate of `open` shows how many are in use.
bool descriptors_are_short(const Fd& open) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const Fd lowest_free(::fcntl(open.get(), F_DUPFD_CLOEXEC, 0));
  const rlim_t usable = limit.rlim_cur - std::min(spared_descriptors, limit.rlim_cur / 2);
  return !lowest_free || static_cast<rlim_t>(lowest_free.get()) >= usable;
}

}  // namespace

/// While the loop runs, only its thread touches anything but the published counters.
class StoreServer::Impl {
 public:
  explicit Impl(const StoreServerOptions& options)
      : key_(make_store_key(options)),
        state_(options.secret, options.ticket, {}, make_guard(options)),
        logger_(options.logger) {
    for (Fd& fd : open_listeners(options)) {
      port_ = local_port(fd.get());
      await_clients(listeners_.emplace_back(loop_, std::move(fd)));
    }
    loop_.start("coll-store");
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    const std::future<void> drained = drained_.get_future();
    loop_.post([this] {
      closing_ = true;
      settle();
    });
    drained.wait_for(closing_limit);
    loop_.stop();
  }

  std::uint16_t port() const noexcept { return port_; }
  bool in_forked_child() const noexcept { return mark_.in_child(); }
  StoreCounters counters() const {
    const std::lock_guard lock(counters_mutex_);
    return counters_;
  }

 private:
  void await_clients(StoreListener& listener) {
    listener.paused = false;
    listener.watcher.once_readable([this, &listener] {
      if (accept(listener)) {
        await_clients(listener);
      } else {
        listener.paused = true;
        accept_timer_.once_at(deadline_after(accept_pause), [this] { resume_accepting(); });
      }
      settle();
    });
  }

  void resume_accepting() {
    for (StoreListener& listener : listeners_) {
      if (listener.paused) await_clients(listener);
    }
  }

  /// One at a time, so that a flood of connections cannot starve the clients. False if there is no room.
  bool accept(const StoreListener& listener) {
    const bool is_short = connections_.size() >= least_connections && descriptors_are_short(listener.socket);
    if (!state_.make_room(Clock::now(), is_short)) return false;
    carry_out_actions();
    try {
      Fd socket = accept_connection(listener.socket.get());
      if (socket && (key_ || peer_is_same_user(socket.get()))) admit(std::move(socket));
      return true;
    } catch (const std::exception&) {
      state_.make_room(Clock::now(), true);
      return false;
    }
  }

  void admit(Fd socket) {
    const int fd = socket.get();
    Connection stream =
        key_ ? Connection(std::move(socket), *key_, Connection::Role::server) : Connection(std::move(socket));
    const ClientId client = state_.connect(Clock::now());
    connections_.try_emplace(client, loop_, std::move(stream));
    read(client);
    // A rank's first message has been answered by now. Any other connection has spent its grace in the
    // backlog, so a backlog full of those drains at once.
    if (connections_.contains(client))
      state_.set_silent_since(client, Clock::now() - time_since_last_send(fd));
  }

  EventLoop::Callback then(void (Impl::*step)(ClientId), ClientId client) {
    return [this, step, client] {
      (this->*step)(client);
      settle();
      resume_accepting();
    };
  }

  void read(ClientId client) {
    StoreConnection& connection = connections_.at(client);
    try {
      connection.secured = connection.secured || connection.stream.handshake();
      while (connection.secured) {
        const std::size_t count = connection.stream.read(std::as_writable_bytes(std::span(buffer_)));
        if (count == 0) break;
        // A client that asks again without reading its reply could pile up replies without bound.
        if (connection.unsent) return drop(client);
        state_.receive(client, {buffer_.data(), count}, Clock::now());
        carry_out_actions();
        if (!connections_.contains(client)) return;
      }
    } catch (const Error& error) {
      if (!connection.secured) fail_handshake(client, error);
      return drop(client);
    }
    connection.watcher.once_readable(then(&Impl::read, client));
  }

  /// Anyone can send a wrong secret, so that must not end the job. The operator is told once.
  void fail_handshake(ClientId client, const Error& error) {
    const bool wrong_secret = error.code() == ErrorCode::invalid_argument;
    state_.handshake_failed(client, wrong_secret);
    if (wrong_secret && !std::exchange(warned_, true)) {
      logger_.write(LogLevel::warn, fmt::format("the store on port {} refused a process because {}", port_,
                                                different_secrets));
    }
  }

  void write(ClientId client) {
    StoreConnection& connection = connections_.at(client);
    const std::string_view frame = *connection.unsent;
    try {
      for (std::size_t taken = 1; taken != 0 && connection.sent < frame.size(); connection.sent += taken) {
        taken = connection.stream.write(frame.substr(connection.sent, transfer_bytes));
      }
      if (connection.sent < frame.size() || !connection.stream.flush()) {
        return connection.watcher.once_writable(then(&Impl::write, client));
      }
    } catch (const Error&) {
      return drop(client);
    }
    connection.unsent.reset();
    connection.sent = 0;
    state_.reply_sent(client, Clock::now());
  }

  void drop(ClientId client) {
    state_.disconnect(client);
    connections_.erase(client);
  }

  void carry_out_actions() {
    {
      // A client that has its reply finds its request counted.
      const std::lock_guard lock(counters_mutex_);
      counters_ = state_.counters();
    }
    for (StoreState::Action& action : state_.take_actions()) {
      const auto found = connections_.find(action.client);
      if (found == connections_.end()) continue;
      if (action.send && !found->second.unsent) {
        found->second.unsent = std::move(action.send);
        write(action.client);
      }
      if (action.close) drop(action.client);
    }
  }

  /// Carries out what the last event led to.
  void settle() {
    state_.advance(Clock::now());
    carry_out_actions();
    if (const auto due = state_.next_due(); due && *due < alarm_time_) {
      alarm_time_ = *due;
      alarm_.once_at(*due, [this] {
        alarm_time_ = TimePoint::max();
        settle();
      });
    }
    if (closing_) drain();
  }

  void drain() {
    const bool busy = state_.busy();
    if (!busy || !state_.expects_clients_back()) listeners_.clear();
    const auto sending = [](const auto& entry) { return entry.second.unsent != nullptr; };
    if (busy || std::ranges::any_of(connections_, sending)) return;
    closing_ = false;
    connections_.clear();
    drained_.set_value();
  }

  ForkMark mark_;
  std::optional<TlsKey> key_;  // slow to make, so it comes before the guard starts its clock
  StoreState state_;
  Logger logger_;
  bool warned_ = false;
  bool closing_ = false;
  std::promise<void> drained_;
  std::uint16_t port_ = 0;
  std::vector<char> buffer_ = std::vector<char>(transfer_bytes);

  EventLoop loop_{logger_};
  EventLoop::Timer alarm_{loop_};
  TimePoint alarm_time_ = TimePoint::max();
  EventLoop::Timer accept_timer_{loop_};
  std::list<StoreListener> listeners_;
  std::map<ClientId, StoreConnection> connections_;

  mutable std::mutex counters_mutex_;
  StoreCounters counters_;
};

StoreServer::StoreServer(const StoreServerOptions& options) : impl_(std::make_unique<Impl>(options)) {}

StoreServer::~StoreServer() {
  // The child has no thread to join, and shares the parent's epoll set.
  if (impl_->in_forked_child()) std::ignore = impl_.release();
}

std::uint16_t StoreServer::port() const noexcept { return impl_->port(); }

StoreCounters StoreServer::counters() const { return impl_->counters(); }

}  // namespace collectives::detail
