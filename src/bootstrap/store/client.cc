#include "bootstrap/store/client.h"

#include <collectives/types.h>
#include <unistd.h>

#include <functional>
#include <limits>
#include <mutex>
#include <thread>

#include "base/hash.h"
#include "base/text.h"
#include "bootstrap/secret.h"
#include "bootstrap/store/protocol.h"
#include "net/address.h"
#include "net/connection.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// The server ends waits, so that the connection stays in step. Its answer gets this long to arrive.
constexpr Milliseconds reply_slack = std::chrono::seconds(2);
/// How long an address may drop packets before the attempt is given up.
constexpr Milliseconds connect_limit = std::chrono::seconds(2);
/// The bounds on one of the constructor's attempts. A connection may wait long in a busy store's backlog.
constexpr Milliseconds shortest_attempt = std::chrono::seconds(1);
constexpr Milliseconds longest_attempt = std::chrono::seconds(30);

std::string round_trip(Connection& connection, std::string_view request, std::size_t largest_reply,
                       TimePoint deadline) {
  write_all(connection, request, deadline);
  const auto size = WireReader(read_exactly(connection, sizeof(FrameSize), deadline)).get<FrameSize>();
  if (size == 0 || size > largest_reply) throw_error(ErrorCode::system, "something else answers there");
  return read_exactly(connection, size, deadline);
}

/// Each visit costs both ends a TLS handshake, so the pause grows with the wait.
void pause_before_returning(TimePoint start, TimePoint deadline) {
  const TimePoint now = Clock::now();
  const auto pause =
      std::clamp<Clock::duration>((now - start) / 4, Milliseconds(20), std::chrono::seconds(1));
  std::this_thread::sleep_for(std::min(pause, deadline - now));
}

}  // namespace

std::string to_string(const StoreAddress& address) {
  return address.local_socket.empty() ? format_endpoint(address.host, address.port)
                                      : "@" + address.local_socket;
}

class StoreClient::Impl {
 public:
  Impl(const StoreAddress& address, std::string_view secret) : address_(address), secret_(secret) {
    if (address.local_socket.empty()) key_.emplace(secret);
  }

  const std::string& own_address() const noexcept { return own_address_; }
  const StoreAddress& address() const noexcept { return address_; }
  std::uint64_t instance() const noexcept { return instance_; }

  void connect_first(TimePoint connect_deadline, TimePoint deadline) {
    Greeting greeting;
    try {
      greeting = connect(connect_deadline, deadline);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) {
        throw_error(ErrorCode::unavailable, "no store answers at {}: {}", to_string(address_), error.what());
      }
      greeting.refusal = error;
    }
    if (greeting.refusal) {
      throw_error(greeting.refusal->code(), "the store at {} refuses this process: {}", to_string(address_),
                  greeting.refusal->what());
    }
    instance_ = greeting.instance;
    own_address_ = local_address(greeting.connection.fd());
    address_.host = greeting.address;
    address_.ticket.clear();  // it is good only until the first rendezvous ends
    idle_.push_back(std::move(greeting.connection));
  }

  /// The fields of an `ok` reply, or nullopt for `absent`. `request` is called for each attempt.
  std::optional<std::string> call(const std::function<std::string()>& request, TimePoint deadline,
                                  bool stay_connected = true) {
    const TimePoint start = Clock::now();
    const TimePoint limit = deadline_after(time_left(deadline)) + reply_slack;
    while (Clock::now() < limit) {
      std::string reply = exchange(request, limit, stay_connected);
      WireReader reader(reply);
      const auto kind = reader.get<Reply>();
      if (kind == Reply::ok) return std::move(reply.erase(0, sizeof kind));
      if (kind == Reply::absent) return std::nullopt;
      if (kind == Reply::failed) throw read_failure(reader);
      if (kind != Reply::later) throw_error(ErrorCode::system, "the store sent a reply of an unknown kind");
      pause_before_returning(start, deadline);
    }
    throw_error(ErrorCode::timeout, "the store at {} stayed too busy to answer", to_string(address_));
  }

  std::optional<std::string> get(std::string_view key, TimePoint wait_until, TimePoint deadline) {
    check_sizes({}, key, {});
    const auto reply = call(
        [&] { return make_frame(Request::get, key, std::int64_t{time_left(wait_until).count()}); }, deadline);
    if (!reply) return std::nullopt;
    return WireReader(*reply).get<std::string>();
  }

 private:
  struct Greeting {
    Connection connection;
    std::string address;
    std::uint64_t instance = 0;
    std::optional<Error> refusal;
  };

  /// Throws `peer_lost` only if a connection was made and then closed.
  Greeting connect(TimePoint connect_deadline, TimePoint deadline) const {
    Greeting greeting;
    if (key_) {
      HostConnection reached = connect_host(address_.host, address_.port, connect_deadline);
      greeting.address = std::move(reached.address);
      greeting.connection = Connection(std::move(reached.socket), *key_, Connection::Role::client);
    } else {
      greeting.connection = Connection(connect_to_own_user(connect_deadline));
    }
    try {
      shake_hands(greeting.connection, deadline);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) throw;
      throw Error(ErrorCode::invalid_argument, std::string(different_secrets));
    }
    const std::string reply = round_trip(greeting.connection, make_hello_frame(address_.ticket, secret_),
                                         max_overhead_bytes, deadline);
    WireReader reader(reply);
    const auto kind = reader.get<Reply>();
    if (kind == Reply::failed) {
      greeting.refusal = read_failure(reader);
    } else if (kind == Reply::ok && reader.get<std::uint32_t>() == store_magic) {
      greeting.instance = reader.get<std::uint64_t>();
    } else {
      throw_error(ErrorCode::system, "something else answers there");
    }
    return greeting;
  }

  Fd connect_to_own_user(TimePoint deadline) const {
    try {
      Fd socket = connect_local(address_.local_socket, deadline);
      if (!peer_is_same_user(socket.get())) throw_error(ErrorCode::system, "another user listens there");
      return socket;
    } catch (const Error& error) {
      throw Error(ErrorCode::unavailable, error.what());
    }
  }

  /// A connection carries one request at a time, so a thread that finds all of them in use opens another.
  Connection take_connection(TimePoint deadline) {
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      Connection connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
    Greeting greeting = connect(deadline, deadline);
    if (greeting.refusal) throw Error(*greeting.refusal);
    if (greeting.instance != instance_) throw_error(ErrorCode::unavailable, "another store has its address");
    return std::move(greeting.connection);
  }

  std::string exchange(const std::function<std::string()>& request, TimePoint deadline, bool stay_connected) {
    if (const std::lock_guard lock(mutex_); !silent_.empty()) throw Error(ErrorCode::unavailable, silent_);
    for (const Retry retry(deadline);;) {
      try {
        Connection connection = take_connection(deadline);
        std::string reply =
            round_trip(connection, request(), std::numeric_limits<FrameSize>::max(), deadline);
        const std::lock_guard lock(mutex_);
        if (stay_connected && reply != encode(Reply::later)) idle_.push_back(std::move(connection));
        return reply;
      } catch (const Error& error) {
        if (error.code() == ErrorCode::peer_lost && retry.pause()) continue;
        const std::string text =
            fmt::format("the store at {} is lost: {}", to_string(address_), error.what());
        if (Clock::now() < deadline) throw Error(ErrorCode::unavailable, text);
        const std::lock_guard lock(mutex_);
        silent_ = text;
        throw Error(ErrorCode::timeout, text);
      }
    }
  }

  StoreAddress address_;
  std::string secret_;
  std::optional<TlsKey> key_;
  std::uint64_t instance_ = 0;
  std::string own_address_;
  std::mutex mutex_;
  std::vector<Connection> idle_;
  std::string silent_;  // the error of the call that ran into its deadline
};

StoreClient::StoreClient(const StoreAddress& address, std::string_view secret, TimePoint deadline)
    : impl_(std::make_unique<Impl>(address, secret)) {
  for (const Retry retry(deadline);;) {
    try {
      const Milliseconds attempt = std::clamp(time_left(deadline), shortest_attempt, longest_attempt);
      impl_->connect_first(deadline_after(std::min(attempt, 5 * connect_limit)), deadline_after(attempt));
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      if (!retry.pause()) throw Error(ErrorCode::timeout, error.what());
    }
  }
}

StoreClient::StoreClient(std::unique_ptr<Impl> impl) noexcept : impl_(std::move(impl)) {}

StoreClient::~StoreClient() = default;

std::unique_ptr<StoreClient> StoreClient::connect_once(const StoreAddress& address, std::string_view secret,
                                                       TimePoint deadline) {
  auto impl = std::make_unique<Impl>(address, secret);
  impl->connect_first(std::min(deadline, deadline_after(connect_limit)), deadline);
  return std::unique_ptr<StoreClient>(new StoreClient(std::move(impl)));
}

void StoreClient::set(std::string_view key, std::string_view value, TimePoint deadline) {
  check_sizes({}, key, value);
  impl_->call([&] { return make_frame(Request::set, key, value); }, deadline);
}

std::optional<std::string> StoreClient::get(std::string_view key, TimePoint deadline) {
  return impl_->get(key, deadline, deadline);
}

std::optional<std::string> StoreClient::peek(std::string_view key, TimePoint deadline) {
  return impl_->get(key, {}, deadline);
}

std::optional<std::string> StoreClient::compare_and_set(std::string_view key,
                                                        const std::optional<std::string>& expected,
                                                        std::string_view value, TimePoint deadline) {
  check_sizes({}, key, expected.value_or("").append(value));
  const std::vector<std::string> list = expected ? std::vector{*expected} : std::vector<std::string>();
  const auto reply =
      impl_->call([&] { return make_frame(Request::compare_and_set, key, value, list); }, deadline);
  if (!reply) return std::nullopt;
  return WireReader(*reply).get<std::string>();
}

std::string StoreClient::set_if_absent(std::string_view key, std::string_view value, TimePoint deadline) {
  return compare_and_set(key, std::nullopt, value, deadline).value_or(std::string(value));
}

bool StoreClient::erase(std::string_view key, TimePoint deadline) {
  check_sizes({}, key, {});
  return impl_->call([&] { return make_frame(Request::erase, key); }, deadline).has_value();
}

Rendezvous StoreClient::rendezvous(std::string_view key, int rank, int size, std::string_view payload,
                                   TimePoint deadline) {
  check_sizes({}, key, payload);
  const Claim claim{.rank = rank,
                    .size = size,
                    .library_version = std::string(version()),
                    .pid = ::getpid(),
                    .host_name = host_name(),
                    .payload = std::string(payload),
                    .process = this_process(),
                    .id = hash_text(random_hex(8))};
  const auto request = [&] { return make_rendezvous_frame(key, time_left(deadline).count(), claim); };
  const std::string reply = impl_->call(request, deadline, size <= most_watched_ranks).value_or("");
  WireReader reader(reply);
  Rendezvous result{.secret = reader.get<std::string>(), .payloads = reader.get<std::vector<std::string>>()};
  if (std::ssize(result.payloads) != size) {
    throw_error(ErrorCode::system, "the store sent {} payloads for {} ranks", result.payloads.size(), size);
  }
  return result;
}

std::vector<std::string> StoreClient::applications(std::string_view prefix, TimePoint deadline) {
  const auto reply = impl_->call([&] { return make_frame(Request::applications, prefix); }, deadline);
  return WireReader(reply.value_or("")).get<std::vector<std::string>>();
}

bool StoreClient::is_watched(std::string_view prefix, TimePoint deadline) {
  return impl_->call([&] { return make_frame(Request::is_watched, prefix); }, deadline).has_value();
}

void StoreClient::redirect(std::string_view key, int size, const std::vector<int>& ranks,
                           TimePoint deadline) {
  impl_->call([&] { return make_frame(Request::redirect, key, size, ranks); }, deadline);
}

std::uint64_t StoreClient::instance() const noexcept { return impl_->instance(); }

const StoreAddress& StoreClient::address() const noexcept { return impl_->address(); }

const std::string& StoreClient::own_address() const noexcept { return impl_->own_address(); }

const std::string& StoreClient::server_address() const noexcept { return impl_->address().host; }

}  // namespace collectives::detail
