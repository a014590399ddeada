#include "gpu/stand_in/kernels.h"

#include <collectives/types.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "gpu/stand_in/device.h"

namespace stand_in {
namespace {

/// Rounds after every step, and for an average scales each input by a rounded 1/n first. Integers wrap.
template <class T>
void reduce_as(ncclRedOp_t op, std::span<const std::byte* const> inputs, std::size_t count, std::byte* out) {
  constexpr bool is_integer = std::is_integral_v<T>;
  using Wide =
      std::conditional_t<is_integer, std::uint64_t, std::conditional_t<sizeof(T) == 8, double, float>>;
  using Ordered = std::conditional_t<is_integer, T, Wide>;
  const auto wide = [](T value) { return static_cast<Wide>(value); };
  const Wide scale = is_integer ? 1 : wide(T(Wide{1} / static_cast<Wide>(inputs.size())));
  auto* const results = reinterpret_cast<T*>(out);
  for (std::size_t index = 0; index < count; ++index) {
    T result{};
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      T value = reinterpret_cast<const T*>(inputs[rank])[index];
      if (op == ncclAvg) value = T(wide(value) * scale);
      if (rank == 0) {
        result = value;
      } else if (op == ncclMin || op == ncclMax) {
        if ((static_cast<Ordered>(value) < static_cast<Ordered>(result)) == (op == ncclMin)) result = value;
      } else {
        result = T(op == ncclProd ? wide(result) * wide(value) : wide(result) + wide(value));
      }
    }
    if constexpr (is_integer) {
      if (op == ncclAvg) result = T(result / static_cast<T>(inputs.size()));
    }
    results[index] = result;
  }
}

/// In the order of ncclDataType_t.
constexpr std::array reducers = {reduce_as<std::int8_t>,
                                 reduce_as<std::uint8_t>,
                                 reduce_as<std::int32_t>,
                                 reduce_as<std::uint32_t>,
                                 reduce_as<std::int64_t>,
                                 reduce_as<std::uint64_t>,
                                 reduce_as<collectives::Float16>,
                                 reduce_as<float>,
                                 reduce_as<double>,
                                 reduce_as<collectives::BFloat16>,
                                 reduce_as<collectives::Float8E4M3>,
                                 reduce_as<collectives::Float8E5M2>};

sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  (name + '@' + std::to_string(rank)).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  return std::to_array<std::size_t>({1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}).at(type);
}

/// Nothing is buffered: the receiver sends its label, and only then does the data move.
struct Fabric::Message {
  bool is_send;
  int peer;
  Label label;
  std::byte* data;
  std::size_t bytes;
  bool agreed = false;
};

Fabric::Fabric(std::string unique_name, int own_rank, int ranks, int gpu)
    : name(std::move(unique_name)),
      rank(own_rank),
      size(ranks),
      device(gpu),
      to_(ranks, -1),
      from_(ranks, -1) {}

bool Fabric::connect() {
  const int listener = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_un own = address_of(name, rank);
  if (::bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0 ||
      ::listen(listener, size) != 0) {
    broken_rule("two ranks of a communicator have one number");
  }
  for (int peer = 0; peer < size; ++peer) {
    const sockaddr_un theirs = address_of(name, peer);
    to_[peer] = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (!aborted && ::connect(to_[peer], reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) != 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    ::send(to_[peer], &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int accepted = 0; accepted < size && !aborted;) {
    pollfd wanted{listener, POLLIN, 0};
    if (::poll(&wanted, 1, 5) != 1) continue;
    const int socket = ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (::recv(socket, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) from_[peer] = socket;
    ++accepted;
  }
  ::close(listener);
  return !aborted;
}

/// A rank shows that it has come by binding a name, or else by having finished and gone.
bool Fabric::has_met(int peer, const std::string& purpose) {
  if (met_.contains({peer, purpose})) return true;
  const auto [beacon, is_new] = beacons_.try_emplace(purpose);
  if (is_new) {
    beacon->second = ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const sockaddr_un own = address_of(name + purpose, rank);
    if (::bind(beacon->second, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0)
      broken_rule("cannot bind");
  }
  const sockaddr_un theirs = address_of(name + purpose, peer);
  const int probe = ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  pollfd link{to_[peer], 0, 0};
  const bool has_come = ::connect(probe, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) == 0 ||
                        ::poll(&link, 1, 0) == 1;
  ::close(probe);
  if (has_come) met_.emplace(peer, purpose);
  return has_come;
}

bool Fabric::have_met(std::span<const Call> calls) {
  bool all = true;
  for (const Call& call : calls) {
    if (call.label.kind == Label::transfer) {
      const auto [from, to] = call.in != nullptr ? std::pair(rank, call.peer) : std::pair(call.peer, rank);
      all &= has_met(call.peer, ':' + std::to_string(from) + '>' + std::to_string(to));
    } else {
      for (int peer = 0; peer < size; ++peer) all &= has_met(peer, ":all");
    }
  }
  return all;
}

void Fabric::close() {
  for (const auto& [purpose, beacon] : beacons_) ::close(beacon);
  for (const std::vector<int>& sockets : {to_, from_}) std::ranges::for_each(sockets, ::close);
}

/// Returns whether the message is finished.
bool Fabric::advance(Message& message) {
  constexpr int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
  const int socket = (message.is_send ? to_ : from_)[message.peer];
  const auto moved = [this](ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) error = ncclRemoteError;
    return static_cast<std::size_t>(std::max<ssize_t>(result, 0));
  };
  if (!message.agreed) {
    Label label = message.label;
    const ssize_t result = message.is_send ? ::recv(socket, &label, sizeof label, flags)
                                           : ::send(socket, &label, sizeof label, flags);
    if (moved(result) == 0) return false;
    if (label != message.label) broken_rule("the kernels of calls that disagree have met");
    message.agreed = true;
  }
  const std::size_t bytes = moved(message.is_send ? ::send(socket, message.data, message.bytes, flags)
                                                  : ::recv(socket, message.data, message.bytes, flags));
  message.data += bytes;
  message.bytes -= bytes;
  return message.bytes == 0;
}

bool Fabric::carry(std::vector<Message> messages) {
  while (!aborted && (!messages.empty() || error != ncclSuccess)) {
    // Only the first message on each socket may move.
    std::vector<pollfd> waits;
    for (auto message = messages.begin(); message != messages.end() && error == ncclSuccess;) {
      const int socket = (message->is_send ? to_ : from_)[message->peer];
      if (std::ranges::count(waits, socket, &pollfd::fd) != 0) {
        ++message;
      } else if (advance(*message)) {
        message = messages.erase(message);
      } else {
        waits.push_back(
            {socket, static_cast<short>(message->is_send == message->agreed ? POLLOUT : POLLIN), 0});
        ++message;
      }
    }
    if (!messages.empty() || error != ncclSuccess) ::poll(waits.data(), waits.size(), 2);
  }
  return !aborted;
}

bool Fabric::gather(const std::string& mine, std::vector<std::string>& all) {
  std::string padded = mine;
  padded.resize(128);
  all.assign(size, padded);
  std::vector<Message> messages;
  for (int peer = 0; peer < size; ++peer) {
    messages.push_back(
        {true, peer, {Label::set_up}, reinterpret_cast<std::byte*>(padded.data()), padded.size()});
    messages.push_back(
        {false, peer, {Label::set_up}, reinterpret_cast<std::byte*>(all[peer].data()), padded.size()});
  }
  return carry(messages);
}

/// Every rank that needs a result gets the inputs that make it.
bool Fabric::run_collective(const Call& call) {
  const Label& label = call.label;
  const std::size_t bytes = label.count * size_of(label.type);
  const auto gives = [&](int peer) { return label.kind != Label::broadcast || peer == label.root; };
  const auto takes = [&](int peer) { return label.kind != Label::reduce || peer == label.root; };
  const std::size_t stride = label.kind == Label::reduce_scatter ? bytes : 0;
  std::byte* const in = gives(rank) ? device_bytes(call.in, bytes + stride * (size - 1), device) : nullptr;
  std::vector<std::byte> received(bytes * size);
  std::vector<const std::byte*> inputs;
  std::vector<Message> messages;
  for (int peer = 0; peer < size; ++peer) {
    if (gives(rank) && takes(peer)) messages.push_back({true, peer, label, in + stride * peer, bytes});
    if (!takes(rank) || !gives(peer)) continue;
    messages.push_back({false, peer, label, &received[bytes * inputs.size()], bytes});
    inputs.push_back(messages.back().data);
  }
  if (!carry(messages)) return false;
  if (label.kind == Label::broadcast || label.kind == Label::all_gather) {
    std::memcpy(device_bytes(call.out, bytes * inputs.size(), device), received.data(),
                bytes * inputs.size());
  } else if (takes(rank)) {
    reducers.at(label.type)(label.op, inputs, label.count, device_bytes(call.out, bytes, device));
  }
  return true;
}

void Fabric::flush() {
  while (proxy_busy_) nap();
}

void Fabric::run(std::span<const Call> calls) {
  static const bool buffers_sends = std::getenv("STAND_IN_BUFFERS_SENDS") != nullptr;
  flush();
  std::vector<Message> transfers;
  for (const Call& call : calls) {
    if (aborted) return;
    if (call.label.kind != Label::transfer) {
      run_collective(call);
      continue;
    }
    const std::size_t bytes = call.label.count * size_of(call.label.type);
    const bool is_send = call.in != nullptr;
    transfers.push_back(
        {is_send, call.peer, call.label, device_bytes(is_send ? call.in : call.out, bytes, device), bytes});
  }
  if (!buffers_sends || transfers.size() != 1 || !transfers[0].is_send) {
    carry(transfers);
    return;
  }
  Message send = transfers[0];
  proxy_busy_ = true;
  std::thread([this, send, copy = std::vector(send.data, send.data + send.bytes)]() mutable {
    send.data = copy.data();
    carry({send});
    proxy_busy_ = false;
  }).detach();
}

}  // namespace stand_in
