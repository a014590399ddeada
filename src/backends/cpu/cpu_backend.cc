#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/messenger.h"
#include "backends/network/network_exchange.h"
#include "backends/network/network_transport.h"
#include "backends/network/two_level_transport.h"
#include "backends/shm/shm_transport.h"
#include "channels/fabric/fabric_channels.h"
#include "channels/gloo/gloo_channels.h"
#include "channels/lane_pipe.h"
#include "channels/provided_network.h"
#include "channels/shm/shm_pipe.h"
#include "channels/tcp/tcp_network.h"

namespace collectives::detail {
namespace {

Network& choose_network(const BackendRequest& request, ControlPlane& plane) {
  if (request.channels)
    return provided_network(plane, request.channels->name(), [&] { return request.channels; });
  if (request.kind == BackendKind::gloo) return provided_network(plane, "gloo", make_gloo_channels);
  if (request.kind == BackendKind::fabric) return provided_network(plane, "fabric", make_fabric_channels);
  return tcp_network(plane);
}

}  // namespace

CpuBackend::CpuBackend(const BackendRequest& request, Watch& watch) {
  Team& team = watch.team();
  const Hosts hosts(team);
  const bool names_a_network =
      request.channels || (request.kind != BackendKind::automatic && request.kind != BackendKind::shm);
  const bool shares_memory = !names_a_network && (hosts.count() == 1 || hosts.count() < team.size());
  const std::vector<int> all = team.ranks();

  if (shares_memory) {
    segment_ = std::make_unique<Segment>(Roster(hosts.ranks[hosts.of[team.rank()]], team.rank()), watch);
    name_ = "shm";
  }
  if (names_a_network || hosts.count() > 1) {
    Network& network = choose_network(request, *team.plane());
    name_ += fmt::format("{}{}", shares_memory ? "+" : "", network.name());
    lanes_ = std::make_unique<TeamLanes>(network, team);
    exchange_ = std::make_unique<NetworkExchange>(*lanes_, team);
  }
  if (!exchange_) {
    transport_ = std::make_unique<ShmTransport>(*segment_, team);
  } else if (!shares_memory) {
    transport_ = std::make_unique<NetworkTransport>(*exchange_, Roster(all, team.rank()));
  } else {
    transport_ =
        std::make_unique<TwoLevelTransport>(Roster(all, team.rank()), hosts, *segment_, *exchange_, team);
  }
  collectives_.emplace(*transport_);

  messenger_ = std::make_unique<Messenger>(team, segment_ ? &segment_->own_doorbell() : nullptr,
                                           [this](int peer, Doorbell& doorbell) {
                                             if (segment_) {
                                               const Roster place(segment_->roster().team_ranks, peer);
                                               if (place.rank < place.size)
                                                 return make_shm_pipe(*segment_, place.rank);
                                             }
                                             return make_lane_pipe(*lanes_, peer, doorbell);
                                           });
}

CpuBackend::~CpuBackend() = default;

template <class Body>
void CpuBackend::on_network(Watch& watch, const Body& body) {
  exchange_->bind(watch);
  try {
    body();
  } catch (...) {
    exchange_->abandon();
    throw;
  }
}

void CpuBackend::run(const Op& op, Stream /*stream*/, Watch& watch) {
  if (!exchange_) return collectives_->run(op, watch);
  on_network(watch, [&] { collectives_->run(op, watch); });
}

void CpuBackend::compare(const Op& op, Watch& watch) {
  const auto begin = [&] {
    transport_->begin(
        {.kind = op.kind, .root = op.root, .in_counts = op.in_counts, .out_counts = op.out_counts}, watch);
  };
  exchange_ ? on_network(watch, begin) : begin();
}

void CpuBackend::exchange(std::span<const Transfer> transfers, Stream /*stream*/, Watch& watch) {
  messenger_->exchange(transfers, watch);
}

std::shared_ptr<std::byte> CpuBackend::allocate_shared(std::size_t bytes, Watch& watch) {
  return segment_ ? segment_->regions().allocate(bytes, segment_->roster(), watch)
                  : Backend::allocate_shared(bytes, watch);
}

std::shared_ptr<Completion> CpuBackend::post(const Transfer& transfer, Stream /*stream*/, Watch& watch) {
  return messenger_->post(transfer, watch.timeout());
}

std::shared_ptr<Completion> CpuBackend::post_from_any(const Transfer& receive, const OnMatch& on_match,
                                                      Stream /*stream*/, Watch& watch) {
  return messenger_->post(receive, watch.timeout(), on_match);
}

}  // namespace collectives::detail
