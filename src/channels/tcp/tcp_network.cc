#include "channels/tcp/tcp_network.h"

#include <poll.h>

#include "control/overlay.h"

namespace collectives::detail {
namespace {

class TcpChannel final : public Channel {
 public:
  explicit TcpChannel(Connection connection) : connection_(std::move(connection)) {}

  // The control plane's connector has done this part.
  std::string address() override { return {}; }
  void connect(std::string_view /*peer_address*/) override {}

  std::size_t write(std::span<const Bytes> parts) override { return connection_.write(parts); }
  std::size_t read(MutableBytes into) override { return connection_.read(into); }
  bool flush() override { return connection_.flush(); }
  Readiness prepare_to_sleep(bool writing) override {
    return {connection_.fd(), static_cast<short>(writing ? POLLIN | POLLOUT : POLLIN)};
  }

 private:
  Connection connection_;
};

/// A firewall may let only one of two ranks call the other. So a rank that does not get through asks its peer
/// to call, and the channel fails only when both have given up.
class TcpNetwork final : public Network {
 public:
  explicit TcpNetwork(ControlPlane& plane) : Network(plane) {}

  std::string_view name() const noexcept override { return "tcp"; }

  void on_connection(int peer, Connection connection) override {
    calls_[peer].is_connected = true;
    plane().config().encrypt ? connection.read_ahead() : connection.stop_encrypting();
    multiplexer(peer).attach(std::make_unique<TcpChannel>(std::move(connection)));
  }
  void on_no_connection(int peer, const std::string& why) override {
    calls_[peer].own_problem = "cannot connect to " + why;
    tell(peer, gave_up);
    dial_or_fail(peer);
  }
  void on_address(int peer, std::string_view message) override {
    Call& call = calls_[peer];
    call.peer_is_calling = true;
    call.peer_gave_up |= message == gave_up;
    dial_or_fail(peer);
  }
  void tick() override {
    for (const int peer : plane().overlay().connector().unanswered()) {
      const auto call = calls_.find(peer);
      if (call != calls_.end() && !call->second.is_connected &&
          !std::exchange(call->second.peer_is_calling, true))
        tell(peer, {});
    }
    Network::tick();
  }

 private:
  static constexpr std::string_view gave_up = "x";

  struct Call {
    bool is_connected = false;
    bool peer_is_calling = false;
    bool peer_gave_up = false;
    std::string own_problem;
  };

  void connect(int peer) override {
    plane().loop().post([this, peer] { dial_or_fail(peer); });
  }
  bool has_sockets() const noexcept override { return true; }

  void dial_or_fail(int peer) {
    const Call& call = calls_[peer];
    if (call.is_connected) return;
    if (call.own_problem.empty())
      return plane().overlay().connector().connect(peer, Connector::Purpose::data);
    if (call.peer_gave_up) multiplexer(peer).fail(std::make_exception_ptr(BrokenChannel(call.own_problem)));
  }
  void tell(int peer, std::string_view message) {
    plane().overlay().multicast(
        {&peer, 1}, {.kind = MessageKind::channel_address, .topic = ControlPlane::tcp_network}, message);
  }

  /// The control thread's.
  std::map<int, Call> calls_;
};

}  // namespace

Network& tcp_network(ControlPlane& plane) {
  return static_cast<Network&>(
      plane.data_network(ControlPlane::tcp_network, [&] { return std::make_unique<TcpNetwork>(plane); }));
}

}  // namespace collectives::detail
