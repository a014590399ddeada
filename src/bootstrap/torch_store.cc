#include "bootstrap/torch_store.h"

#include <poll.h>

#include "base/wire.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

// A request is an opcode and its fields, which happen to be encoded as base/wire.h encodes ours.
enum class Opcode : std::uint8_t { validate = 0, set = 1, get = 3, check = 5, wait = 6, cancel_wait = 12 };

constexpr std::uint32_t validation_magic = 0x3C85F7CE;
constexpr char keys_exist = 0;
constexpr char wait_cancelled = 1;
constexpr std::uint64_t largest_value = 1U << 20U;
/// A request sent just before the deadline still gets this long.
constexpr Milliseconds shortest_wait = std::chrono::seconds(2);

std::string path_of(const std::string& key) { return "/" + key; }

}  // namespace

TorchStore::TorchStore(const std::string& host, std::uint16_t port, TimePoint deadline)
    : label_("torchrun's store at " + format_endpoint(host, port)), deadline_(deadline) {
  for (const Retry retry(deadline); !connection_.socket;) {
    try {
      connection_ = connect_host(host, port, deadline_after(shortest_wait));
    } catch (const Error& error) {
      if (!retry.pause()) throw_error(ErrorCode::timeout, "{} did not come up: {}", label_, error.what());
    }
  }
  send(encode(Opcode::validate, validation_magic));
}

void TorchStore::set(const std::string& key, const std::string& value) {
  // `set` has no reply, so a `check` behind it shows that it has taken effect.
  send(encode(Opcode::set, path_of(key), value, Opcode::check, std::vector{path_of(key)}));
  if (receive(1).front() != keys_exist) fail("it did not keep a key");
}

std::optional<std::string> TorchStore::get(const std::string& key, Milliseconds timeout) {
  if (!wait_for(path_of(key), timeout)) return std::nullopt;
  send(encode(Opcode::get, path_of(key)));
  const auto size = WireReader(receive(sizeof(std::uint64_t))).get<std::uint64_t>();
  if (size > largest_value) fail("its reply makes no sense");
  return receive(size);
}

bool TorchStore::wait_for(const std::string& path, Milliseconds timeout) {
  send(encode(Opcode::wait, std::vector{path}));
  const bool answered = wait_ready(connection_.socket.get(), POLLIN, deadline_after(timeout));
  if (!answered) send(encode(Opcode::cancel_wait));
  const bool exists = receive(1).front() == keys_exist;
  // The key can come while the cancellation is on its way. Then both are answered.
  if (!answered && exists && receive(1).front() != wait_cancelled) fail("its reply makes no sense");
  return exists;
}

void TorchStore::send(std::string_view bytes) {
  try {
    write_all(connection_.socket.get(), bytes, reply_deadline());
  } catch (const Error& error) {
    fail(error.what());
  }
}

std::string TorchStore::receive(std::size_t bytes) {
  try {
    return read_exactly(connection_.socket.get(), bytes, reply_deadline());
  } catch (const Error& error) {
    fail(error.what());
  }
}

TimePoint TorchStore::reply_deadline() const { return std::max(deadline_, deadline_after(shortest_wait)); }

void TorchStore::fail(std::string_view reason) const {
  throw_error(ErrorCode::unavailable, "cannot use {}: {}", label_, reason);
}

}  // namespace collectives::detail
