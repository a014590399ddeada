#include "channels/provided_network.h"

#include "base/errors.h"
#include "base/hash.h"
#include "control/overlay.h"

namespace collectives::detail {
namespace {

/// A base class, so that the provider outlives the Network's channels.
struct ProviderOwner {
  std::shared_ptr<ChannelProvider> provider;
};

class ProvidedNetwork final : private ProviderOwner, public Network {
 public:
  ProvidedNetwork(ControlPlane& plane, std::uint64_t id, std::shared_ptr<ChannelProvider> given)
      : ProviderOwner{std::move(given)}, Network(plane), id_(id) {}

  std::string_view name() const noexcept override { return provider->name(); }

  /// An empty message only asks the peer to open its end. By then the two have a link, which shows the route.
  void on_address(int peer, std::string_view message) override {
    const auto [entry, is_new] = opening_.try_emplace(peer);
    std::unique_ptr<Channel>& channel = entry->second;
    try {
      if (is_new) {
        channel = provider->open({.rank = world_rank(plane().rank()),
                                  .peer = world_rank(peer),
                                  .local_address = plane().overlay().own_address_towards(peer),
                                  .wake = waker(peer)});
        if (!channel) throw std::runtime_error("the provider gave none");
        tell(peer, has_address + channel->address());
      }
    } catch (const std::exception& error) {
      channel.reset();
      return multiplexer(peer).fail(std::make_exception_ptr(
          Error(ErrorCode::system, fmt::format("cannot open a {} channel to world rank {}: {}", name(),
                                               world_rank(peer), error.what()))));
    }
    if (message.empty() || !channel) return;
    try {
      channel->connect(message.substr(1));
      multiplexer(peer).attach(std::move(channel));
    } catch (const std::exception& error) {
      channel.reset();
      multiplexer(peer).fail(std::make_exception_ptr(BrokenChannel(error.what())));
    }
  }

 private:
  static constexpr char has_address = '@';

  int world_rank(int rank) const { return plane().world().members[rank].world_rank; }
  void connect(int peer) override { tell(peer, {}); }
  void tell(int peer, const std::string& message) {
    plane().overlay().send(peer, {.kind = MessageKind::channel_address, .topic = id_}, message);
  }

  std::uint64_t id_;
  /// The control thread's. An entry is empty once its channel has been handed on.
  std::map<int, std::unique_ptr<Channel>> opening_;
};

}  // namespace

Network& provided_network(ControlPlane& plane, std::string_view name,
                          const std::function<std::shared_ptr<ChannelProvider>()>& make) {
  const std::uint64_t id = hash_text(name) | 1U;  // never ControlPlane::tcp_network
  return static_cast<Network&>(
      plane.data_network(id, [&] { return std::make_unique<ProvidedNetwork>(plane, id, make()); }));
}

}  // namespace collectives::detail
