#include "net/connection.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <array>

#include "base/errors.h"
#include "base/sizes.h"
#include "net/socket.h"

namespace collectives::detail {

/// OpenSSL reads straight from the socket. It writes to `unsent`, so that many records take one system call,
/// and so that a write is never left half done inside it.
struct Connection::Tls {
  static constexpr std::size_t record_bytes = 16 * kib;
  /// What is encrypted for one system call: a segment of a collective, and its headers.
  static constexpr std::size_t batch_bytes = 272 * kib;
  /// What is fetched by one: two records. With 128 KiB, an allreduce of 32 KiB took 1.13 times as long.
  static constexpr std::size_t read_ahead_bytes = 34 * kib;

  static Tls& of(BIO* bio) { return *static_cast<Tls*>(BIO_get_data(bio)); }

  static int on_read(BIO* bio, char* into, std::size_t room, std::size_t* got) {
    Tls& self = of(bio);
    BIO_clear_retry_flags(bio);
    try {
      *got = read_some(self.socket, {into, room});
    } catch (...) {
      self.failure = std::current_exception();
      return 0;
    }
    if (*got == 0) BIO_set_retry_read(bio);
    return *got == 0 ? 0 : 1;
  }

  static int on_write(BIO* bio, const char* bytes, std::size_t size, std::size_t* taken) {
    try {
      of(bio).unsent.append(bytes, *taken = size);
      return 1;
    } catch (...) {
      of(bio).failure = std::current_exception();
      return 0;
    }
  }

  static const BIO_METHOD* method() {
    static const BIO_METHOD* const made = [] {
      BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "collectives");
      BIO_meth_set_read_ex(method, on_read);
      BIO_meth_set_write_ex(method, on_write);
      BIO_meth_set_ctrl(method,
                        [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
      return method;
    }();
    return made;
  }

  Tls(int fd, const TlsKey& shared_key) : socket(fd), key(shared_key), ssl(SSL_new(key.context()), SSL_free) {
    BIO* const bio = ssl ? BIO_new(method()) : nullptr;
    if (bio == nullptr) throw_errno("start a TLS session", ENOMEM);
    BIO_set_data(bio, this);
    SSL_set_bio(ssl.get(), bio, bio);
  }

  /// After a call that did not succeed. Returns if that only lacks bytes from the socket.
  void check() {
    if (!failure && SSL_want_read(ssl.get()) && BIO_should_retry(SSL_get_rbio(ssl.get()))) return;
    const unsigned long code = ERR_peek_last_error();
    ERR_clear_error();
    if (failure) std::rethrow_exception(failure);
    // Which alert a wrong key draws depends on OpenSSL's version.
    for (const int reason : {SSL_R_BINDER_DOES_NOT_VERIFY, SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER,
                             SSL_R_TLSV1_ALERT_DECRYPT_ERROR}) {
      if (ERR_GET_REASON(code) == reason) throw_invalid("the other end has another secret");
    }
    const char* const reason = ERR_reason_error_string(code);
    throw_error(ErrorCode::system, "TLS failed: {}", reason != nullptr ? reason : "the session has ended");
  }

  void encrypt(Bytes bytes) {
    std::size_t taken = 0;
    if (bytes.empty() || SSL_write_ex(ssl.get(), bytes.data(), bytes.size(), &taken) == 1) return;
    check();
    throw_error(ErrorCode::system, "TLS failed: the handshake is unfinished");
  }

  int socket;
  TlsKey key;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl;
  std::string unsent;
  std::size_t sent = 0;
  std::exception_ptr failure;
};

Connection::Connection() noexcept = default;
Connection::Connection(Fd socket) noexcept : socket_(std::move(socket)) {}
Connection::Connection(Connection&& other) noexcept = default;
Connection& Connection::operator=(Connection&& other) noexcept = default;
Connection::~Connection() = default;

Connection::Connection(Fd socket, const TlsKey& key, Role role)
    : socket_(std::move(socket)), tls_(std::make_unique<Tls>(fd(), key)) {
  role == Role::client ? SSL_set_connect_state(tls_->ssl.get()) : SSL_set_accept_state(tls_->ssl.get());
  // A server has no certificate to ask for, and OpenSSL lets one that asks resume no external session.
  if (role == Role::server) SSL_set_verify(tls_->ssl.get(), SSL_VERIFY_NONE, nullptr);
}

bool Connection::handshake() {
  if (!tls_) return true;
  const bool done = SSL_do_handshake(tls_->ssl.get()) == 1;
  // A handshake's messages always fit a new socket. An alert among them tells the other end why it failed.
  try {
    flush();
  } catch (const Error&) {
    ERR_clear_error();
    throw;
  }
  if (!done) tls_->check();
  if (done && SSL_session_reused(tls_->ssl.get()) != 1) throw_invalid("the other end did not use the secret");
  return done;
}

std::size_t Connection::write(std::span<const Bytes> parts) {
  if (!tls_) return write_some(fd(), parts);
  if (!flush()) return 0;
  // Short parts share a record with what follows them.
  std::array<std::byte, Tls::record_bytes> record;
  std::size_t filled = 0;
  std::size_t taken = 0;
  for (Bytes part : parts) {
    part = slice(part, 0, Tls::batch_bytes - taken);
    taken += part.size();
    if (filled != 0 || part.size() < record.size()) {
      const Bytes head = slice(part, 0, record.size() - filled);
      copy_bytes(record.data() + filled, head);
      filled += head.size();
      part = part.subspan(head.size());
    }
    if (part.empty()) continue;
    tls_->encrypt({record.data(), std::exchange(filled, 0)});
    tls_->encrypt(part);
  }
  tls_->encrypt({record.data(), filled});
  flush();
  return taken;
}

std::size_t Connection::write(std::string_view text) {
  return write(std::array{std::as_bytes(std::span(text))});
}

bool Connection::flush() {
  if (!tls_ || tls_->unsent.empty()) return true;
  tls_->sent += write_some(fd(), std::string_view(tls_->unsent).substr(tls_->sent));
  if (tls_->sent < tls_->unsent.size()) return false;
  tls_->unsent.clear();
  tls_->sent = 0;
  return true;
}

std::size_t Connection::read(MutableBytes into) {
  if (!tls_) return read_some(fd(), {reinterpret_cast<char*>(into.data()), into.size()});
  std::size_t filled = 0;
  // What came before the end of the stream is returned first, and the next call throws.
  while (filled < into.size() && (filled == 0 || SSL_has_pending(tls_->ssl.get()) == 1)) {
    std::size_t got = 0;
    if (SSL_read_ex(tls_->ssl.get(), into.data() + filled, into.size() - filled, &got) != 1) {
      if (filled == 0 || !tls_->failure) tls_->check();
      break;
    }
    filled += got;
  }
  return filled;
}

void Connection::read_ahead() {
  if (!tls_) return;
  SSL_set_read_ahead(tls_->ssl.get(), 1);
  SSL_set_default_read_buffer_len(tls_->ssl.get(), Tls::read_ahead_bytes);
  SSL_free_buffers(tls_->ssl.get());
}

void Connection::stop_encrypting() noexcept { tls_.reset(); }

namespace {

void await(const Connection& connection, short event, TimePoint deadline) {
  if (wait_ready(connection.fd(), event, deadline)) return;
  throw Error(ErrorCode::timeout,
              event == POLLIN ? "the other end did not answer" : "the other end is not reading");
}

}  // namespace

void shake_hands(Connection& connection, TimePoint deadline) {
  while (!connection.handshake()) await(connection, POLLIN, deadline);
}

void write_all(Connection& connection, std::string_view bytes, TimePoint deadline) {
  while (!bytes.empty() || !connection.flush()) {
    const std::size_t taken = bytes.empty() ? 0 : connection.write(bytes);
    bytes.remove_prefix(taken);
    if (taken == 0) await(connection, POLLOUT, deadline);
  }
}

std::string read_exactly(Connection& connection, std::size_t bytes, TimePoint deadline) {
  constexpr std::size_t first_step = 64 * kib;
  std::string data;
  for (std::size_t filled = 0; filled < bytes;) {
    if (filled == data.size()) data.resize(std::min(bytes, std::max(first_step, 2 * filled)));
    const std::size_t received = connection.read(std::as_writable_bytes(std::span(data)).subspan(filled));
    filled += received;
    if (received == 0) await(connection, POLLIN, deadline);
  }
  return data;
}

}  // namespace collectives::detail
