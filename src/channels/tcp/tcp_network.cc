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

class TcpNetwork final : public Network {
 public:
  explicit TcpNetwork(ControlPlane& plane) : Network(plane) {}

  std::string_view name() const noexcept override { return "tcp"; }

  void on_connection(int peer, Connection connection) override {
    plane().config().encrypt ? connection.read_ahead() : connection.stop_encrypting();
    multiplexer(peer).attach(std::make_unique<TcpChannel>(std::move(connection)));
  }
  void on_no_connection(int peer, const std::string& why) override {
    multiplexer(peer).fail(std::make_exception_ptr(BrokenChannel("cannot connect to " + why)));
  }

 private:
  void connect(int peer) override { plane().overlay().connector().connect(peer, Connector::Purpose::data); }
  bool has_sockets() const noexcept override { return true; }
};

}  // namespace

Network& tcp_network(ControlPlane& plane) {
  return static_cast<Network&>(
      plane.data_network(ControlPlane::tcp_network, [&] { return std::make_unique<TcpNetwork>(plane); }));
}

}  // namespace collectives::detail
