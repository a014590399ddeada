#include "bootstrap/store/client.h"

#include <collectives/types.h>
#include <unistd.h>

#include <limits>
#include <mutex>

#include "bootstrap/store/protocol.h"
#include "net/address.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// The server ends waits, so that the connection stays in step. Its answer gets this long to arrive.
constexpr Milliseconds reply_slack = std::chrono::seconds(2);
/// The bounds on one of the constructor's attempts.
constexpr Milliseconds shortest_attempt = std::chrono::seconds(1);
constexpr Milliseconds longest_attempt = std::chrono::seconds(10);

std::string round_trip(const Fd& socket, std::string_view request, std::size_t largest_reply,
                       TimePoint deadline) {
  write_all(socket.get(), request, deadline);
  const auto size = WireReader(read_exactly(socket.get(), sizeof(FrameSize), deadline)).get<FrameSize>();
  if (size == 0 || size > largest_reply) throw_error(ErrorCode::system, "something else answers there");
  return read_exactly(socket.get(), size, deadline);
}

HostConnection reach(const StoreAddress& address, TimePoint deadline) {
  if (address.local_socket.empty()) return connect_host(address.host, address.port, deadline);
  Fd socket = connect_local(address.local_socket, deadline);
  if (!peer_is_same_user(socket.get())) throw_error(ErrorCode::system, "another user listens there");
  return {std::move(socket), {}};
}

HostConnection connect_and_greet(const StoreAddress& address, std::string_view token, TimePoint deadline) {
  check_token(token);
  std::optional<Error> refusal;
  try {
    HostConnection connection = reach(address, deadline);
    const std::string hello =
        make_frame(Request::hello, store_magic, store_protocol_version, address.ticket, token);
    const std::string reply = round_trip(connection.socket, hello, max_overhead_bytes, deadline);
    if (reply == encode(Reply::ok, store_magic)) return connection;
    WireReader reader(reply);
    if (reader.get<Reply>() != Reply::failed) throw_error(ErrorCode::system, "something else answers there");
    refusal = read_failure(reader);
  } catch (const Error& error) {
    throw_error(ErrorCode::unavailable, "no store answers at {}: {}", to_string(address), error.what());
  }
  throw_error(refusal->code(), "the store at {} refuses this process: {}", to_string(address),
              refusal->what());
}

}  // namespace

std::string to_string(const StoreAddress& address) {
  return address.local_socket.empty() ? format_endpoint(address.host, address.port)
                                      : "@" + address.local_socket;
}

class StoreClient::Impl {
 public:
  Impl(const StoreAddress& address, std::string_view token, TimePoint deadline)
      : address_(address), token_(token) {
    HostConnection connection = connect_and_greet(address, token, deadline);
    own_address_ = local_address(connection.socket.get());
    address_.host = connection.address;
    address_.ticket.clear();  // it is good only until the first meeting ends
    idle_.push_back(std::move(connection.socket));
  }

  const std::string& own_address() const noexcept { return own_address_; }
  const std::string& server_address() const noexcept { return address_.host; }

  /// The fields of an `ok` reply, or nullopt for `absent`.
  std::optional<std::string> call(std::string_view request, TimePoint deadline) {
    const TimePoint limit = deadline_after(time_left(deadline)) + reply_slack;
    Fd socket = take_connection(limit);
    std::string reply;
    try {
      reply = round_trip(socket, request, std::numeric_limits<FrameSize>::max(), limit);
    } catch (const Error& error) {
      const std::lock_guard lock(mutex_);
      lost_ = fmt::format("the store at {} is lost: {}", to_string(address_), error.what());
      throw Error(error.code() == ErrorCode::timeout ? ErrorCode::timeout : ErrorCode::unavailable, lost_);
    }
    {
      const std::lock_guard lock(mutex_);
      idle_.push_back(std::move(socket));
    }
    WireReader reader(reply);
    const auto kind = reader.get<Reply>();
    if (kind == Reply::failed) throw read_failure(reader);
    if (kind == Reply::absent) return std::nullopt;
    reply.erase(0, sizeof kind);
    return reply;
  }

 private:
  /// A connection carries one request at a time, so a thread that finds all of them in use opens another.
  Fd take_connection(TimePoint deadline) {
    {
      const std::lock_guard lock(mutex_);
      if (!lost_.empty()) throw Error(ErrorCode::unavailable, lost_);
      if (!idle_.empty()) {
        Fd socket = std::move(idle_.back());
        idle_.pop_back();
        return socket;
      }
    }
    return connect_and_greet(address_, token_, deadline).socket;
  }

  StoreAddress address_;
  std::string token_;
  std::string own_address_;
  std::mutex mutex_;
  std::vector<Fd> idle_;
  std::string lost_;
};

StoreClient::StoreClient(const StoreAddress& address, std::string_view token, TimePoint deadline) {
  for (const Retry retry(deadline); !impl_;) {
    try {
      const Milliseconds attempt = std::clamp(time_left(deadline), shortest_attempt, longest_attempt);
      impl_ = std::make_unique<Impl>(address, token, deadline_after(attempt));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      if (!retry.pause()) throw Error(ErrorCode::timeout, error.what());
    }
  }
}

StoreClient::StoreClient(std::unique_ptr<Impl> impl) noexcept : impl_(std::move(impl)) {}

StoreClient::~StoreClient() = default;

std::unique_ptr<StoreClient> StoreClient::connect_once(const StoreAddress& address, std::string_view token,
                                                       TimePoint deadline) {
  return std::unique_ptr<StoreClient>(new StoreClient(std::make_unique<Impl>(address, token, deadline)));
}

void StoreClient::set(std::string_view key, std::string_view value, TimePoint deadline) {
  check_sizes({}, key, value);
  impl_->call(make_frame(Request::set, key, value), deadline);
}

std::optional<std::string> StoreClient::get(std::string_view key, TimePoint deadline) {
  check_sizes({}, key, {});
  const std::int64_t wait = time_left(deadline).count();
  const auto reply = impl_->call(make_frame(Request::get, key, wait), deadline);
  if (!reply) return std::nullopt;
  return WireReader(*reply).get<std::string>();
}

std::string StoreClient::set_if_absent(std::string_view key, std::string_view value, TimePoint deadline) {
  check_sizes({}, key, value);
  const auto reply = impl_->call(make_frame(Request::set_if_absent, key, value), deadline);
  return WireReader(reply.value_or("")).get<std::string>();
}

bool StoreClient::erase(std::string_view key, TimePoint deadline) {
  check_sizes({}, key, {});
  return impl_->call(make_frame(Request::erase, key), deadline).has_value();
}

Meeting StoreClient::meet(std::string_view key, int rank, int size, std::string_view payload,
                          TimePoint deadline) {
  check_sizes({}, key, payload);
  const Claim claim{.rank = rank,
                    .size = size,
                    .library_version = std::string(version()),
                    .pid = ::getpid(),
                    .host_name = host_name(),
                    .payload = std::string(payload),
                    .process = this_process()};
  const std::string reply =
      impl_->call(make_meet_frame(key, time_left(deadline).count(), claim), deadline).value_or("");
  WireReader reader(reply);
  Meeting meeting{.secret = reader.get<std::string>(), .payloads = reader.get<std::vector<std::string>>()};
  if (std::ssize(meeting.payloads) != size) {
    throw_error(ErrorCode::system, "the store sent {} payloads for {} ranks", meeting.payloads.size(), size);
  }
  return meeting;
}

const std::string& StoreClient::own_address() const noexcept { return impl_->own_address(); }

const std::string& StoreClient::server_address() const noexcept { return impl_->server_address(); }

}  // namespace collectives::detail
