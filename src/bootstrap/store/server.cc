#include "bootstrap/store/server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <list>
#include <map>
#include <mutex>

#include "base/log.h"
#include "base/thread.h"
#include "bootstrap/store/state.h"
#include "net/address.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Descriptor = asio::posix::stream_descriptor;

constexpr Milliseconds closing_limit = std::chrono::seconds(3);
/// The pause before accepting again when the process is out of descriptors.
constexpr Milliseconds accept_pause{20};
constexpr std::size_t read_bytes = 65536;

/// Asio watches the descriptor, but the Fd owns it, so that forked children close it.
struct Watched {
  Watched(asio::io_context& io, Fd owned) : fd(std::move(owned)), watcher(io, fd.get()) {}
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched() { watcher.release(); }

  Fd fd;
  Descriptor watcher;
};

struct Listener : Watched {
  Listener(asio::io_context& io, Fd owned) : Watched(io, std::move(owned)), pause(io) {}

  asio::steady_timer pause;
};

struct Connection : Watched {
  using Watched::Watched;

  StoreState::Frame unsent;
  std::size_t sent = 0;
};

std::vector<Fd> open_listeners(const StoreServerOptions& options) {
  std::vector<Fd> listeners;
  if (options.scope == StoreServerOptions::Scope::local_socket) {
    listeners.push_back(listen_local(options.local_socket));
    return listeners;
  }
  const bool loopback = options.scope == StoreServerOptions::Scope::loopback;
  if (loopback) listeners.push_back(listen_tcp(loopback_address, options.port));
  try {
    listeners.push_back(loopback ? listen_tcp("::1", local_port(listeners.front().get()))
                                 : listen_tcp("::", options.port));
  } catch (const Error& error) {
    // The machine may have no IPv6.
    if (loopback) return listeners;
    if (error.code() == ErrorCode::unavailable) throw;
    listeners.push_back(listen_tcp("0.0.0.0", options.port));
  }
  return listeners;
}

JobGuard make_guard(const StoreServerOptions& options) {
  constexpr Milliseconds time_to_connect{50};
  const Milliseconds wait =
      options.waits_for_rivals ? Retry::longest_pause + time_to_connect : Milliseconds(0);
  return {options.guarded_prefix, this_process(), deadline_after(wait)};
}

}  // namespace

/// After the constructor, only the server's thread touches anything but the published counters.
class StoreServer::Impl {
 public:
  explicit Impl(const StoreServerOptions& options)
      : state_(options.token, options.ticket, {}, make_guard(options)),
        same_user_only_(options.scope == StoreServerOptions::Scope::local_socket) {
    for (Fd& fd : open_listeners(options)) {
      port_ = local_port(fd.get());
      await_clients(listeners_.emplace_back(io_, std::move(fd)));
    }
    thread_ = start_thread("coll-store", [this] { serve(); });
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    asio::post(io_, [this] { begin_closing(); });
    finish_thread(thread_);
  }

  std::uint16_t port() const noexcept { return port_; }
  bool in_forked_child() const noexcept { return mark_.in_child(); }
  StoreCounters counters() const {
    const std::lock_guard lock(counters_mutex_);
    return counters_;
  }

 private:
  void serve() noexcept {
    try {
      io_.run();
    } catch (const std::exception& error) {
      Logger().write(LogLevel::error, fmt::format("the store has stopped: {}", error.what()));
    }
    listeners_.clear();
    connections_.clear();
  }

  void await_clients(Listener& listener) {
    listener.watcher.async_wait(Descriptor::wait_read, [this, &listener](const error_code& error) {
      if (!error && !closing_) accept(listener);
    });
  }

  /// One at a time, so that a flood of connections cannot starve the clients.
  void accept(Listener& listener) {
    try {
      admit(accept_connection(listener.fd.get()));
      await_clients(listener);
    } catch (const std::exception&) {
      listener.pause.expires_after(state_.drop_stranger() ? Milliseconds(0) : accept_pause);
      listener.pause.async_wait([this, &listener](const error_code& error) {
        if (!error && !closing_) await_clients(listener);
      });
    }
    settle();
  }

  void admit(Fd fd) {
    if (!fd || (same_user_only_ && !peer_is_same_user(fd.get()))) return;
    const ClientId client = state_.connect(Clock::now());
    connections_.try_emplace(client, io_, std::move(fd));
    read(client);
  }

  /// Handlers name their connection by its number, because it may be gone when they run.
  void await(ClientId client, Descriptor::wait_type event, void (Impl::*then)(ClientId)) {
    connections_.at(client).watcher.async_wait(event, [this, client, then](const error_code& error) {
      if (!connections_.contains(client)) return;
      if (error) {
        drop(client);
      } else {
        (this->*then)(client);
      }
      settle();
    });
  }

  void read(ClientId client) {
    const Connection& connection = connections_.at(client);
    std::size_t count = 0;
    try {
      count = read_some(connection.fd.get(), buffer_);
    } catch (const Error&) {
      return drop(client);
    }
    // A client that asks again without reading its reply could pile up replies without bound.
    if (count > 0 && connection.unsent) return drop(client);
    state_.receive(client, {buffer_.data(), count}, Clock::now());
    await(client, Descriptor::wait_read, &Impl::read);
  }

  void write(ClientId client) {
    Connection& connection = connections_.at(client);
    const std::string_view frame = *connection.unsent;
    try {
      connection.sent += write_some(connection.fd.get(), frame.substr(connection.sent));
    } catch (const Error&) {
      return drop(client);
    }
    if (connection.sent < frame.size()) return await(client, Descriptor::wait_write, &Impl::write);
    connection.unsent.reset();
    connection.sent = 0;
  }

  void drop(ClientId client) {
    state_.disconnect(client);
    connections_.erase(client);
  }

  /// Carries out what the last event led to.
  void settle() {
    state_.advance(Clock::now());
    {
      const std::lock_guard lock(counters_mutex_);
      counters_ = state_.counters();
    }
    for (StoreState::Action& action : state_.take_actions()) {
      const auto found = connections_.find(action.client);
      if (found == connections_.end()) continue;
      if (action.send) {
        found->second.unsent = std::move(action.send);
        write(action.client);
      }
      if (action.close) drop(action.client);
    }
    if (const auto due = state_.next_due(); due && *due < alarm_time_) set_alarm(*due);
    const auto sending = [](const auto& entry) { return entry.second.unsent != nullptr; };
    if (closing_ && !state_.busy() && std::ranges::none_of(connections_, sending)) io_.stop();
  }

  void set_alarm(TimePoint time) {
    alarm_time_ = time;
    alarm_.expires_at(time);
    alarm_.async_wait([this](const error_code& error) {
      if (error) return;
      alarm_time_ = TimePoint::max();
      settle();
    });
  }

  void begin_closing() {
    closing_ = true;
    listeners_.clear();
    closing_timer_.expires_after(closing_limit);
    closing_timer_.async_wait([this](const error_code&) { io_.stop(); });
    settle();
  }

  ForkMark mark_;
  StoreState state_;
  bool same_user_only_;
  bool closing_ = false;
  std::uint16_t port_ = 0;
  std::vector<char> buffer_ = std::vector<char>(read_bytes);

  asio::io_context io_{1};
  asio::steady_timer alarm_{io_};
  TimePoint alarm_time_ = TimePoint::max();
  asio::steady_timer closing_timer_{io_};
  std::list<Listener> listeners_;
  std::map<ClientId, Connection> connections_;

  mutable std::mutex counters_mutex_;
  StoreCounters counters_;
  std::thread thread_;
};

StoreServer::StoreServer(const StoreServerOptions& options) {
  try {
    impl_ = std::make_unique<Impl>(options);
  } catch (const boost::system::system_error& error) {
    throw_errno("start the store", error.code().value());
  }
}

StoreServer::~StoreServer() {
  // The child has no thread to join, and shares the parent's epoll set.
  if (impl_->in_forked_child()) std::ignore = impl_.release();
}

std::uint16_t StoreServer::port() const noexcept { return impl_->port(); }

StoreCounters StoreServer::counters() const { return impl_->counters(); }

}  // namespace collectives::detail
