#include "channels/gloo/socket_pipe.h"

#include <string>

#include "base/wire.h"
#include "channels/tuning.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

class SocketPipe final : public Pipe {
 public:
  explicit SocketPipe(Fd socket) : socket_(std::move(socket)) {}

  std::size_t max_payload() const noexcept override { return eager_bytes; }

  bool try_write(const Frame& frame, Bytes payload) override {
    if (outgoing_.empty()) {
      outgoing_.append(reinterpret_cast<const char*>(&frame), sizeof frame);
      if (!payload.empty()) outgoing_.append(reinterpret_cast<const char*>(payload.data()), payload.size());
    }
    outgoing_.erase(0, write_some(socket_.get(), outgoing_));
    return outgoing_.empty();
  }

  std::optional<Arrival> peek() override {
    if (!fill(sizeof(Frame))) return std::nullopt;
    const auto frame = WireReader(incoming_).get<Frame>();
    if (!fill(sizeof frame + frame.length)) return std::nullopt;
    return Arrival{frame, std::as_bytes(std::span(incoming_)).subspan(sizeof frame, frame.length)};
  }

  void pop() override { received_ = 0; }

  pollfd interest() const noexcept override {
    return {.fd = socket_.get(),
            .events = static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT),
            .revents = 0};
  }

 private:
  /// Reads no further than `bytes` into the frame, so that whatever is unread keeps the socket readable.
  bool fill(std::size_t bytes) {
    if (incoming_.size() < bytes) incoming_.resize(bytes);
    if (received_ < bytes) {
      received_ += read_some(socket_.get(), std::span(incoming_).subspan(received_, bytes - received_));
    }
    return received_ >= bytes;
  }

  Fd socket_;
  std::string outgoing_;
  std::string incoming_;
  std::size_t received_ = 0;
};

}  // namespace

std::unique_ptr<Pipe> make_socket_pipe(Fd socket) { return std::make_unique<SocketPipe>(std::move(socket)); }

}  // namespace collectives::detail
