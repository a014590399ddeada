#include "backends/cpu/cpu_backend.h"

#include <numeric>

#include "backends/cpu/messenger.h"
#include "backends/network/network_transport.h"
#include "backends/network/two_level_transport.h"
#include "backends/shm/shm_transport.h"
#include "channels/gloo/gloo_courier.h"
#include "channels/gloo/socket_pipe.h"
#include "channels/shm/shm_pipe.h"

namespace collectives::detail {

CpuBackend::CpuBackend(BackendKind kind, Watch& watch) {
  Team& team = watch.team();
  const Hosts hosts(team);
  const bool shares_memory = kind != BackendKind::gloo && (hosts.count() == 1 || hosts.count() < team.size());
  const bool uses_network = kind == BackendKind::gloo || hosts.count() > 1;
  const auto is_near = [&](int rank) {
    return rank == team.rank() || (shares_memory && hosts.of[rank] == hosts.of[team.rank()]);
  };
  std::vector<int> all(static_cast<std::size_t>(team.size()));
  std::iota(all.begin(), all.end(), 0);

  if (shares_memory) {
    segment_ = std::make_unique<Segment>(Roster(hosts.ranks[hosts.of[team.rank()]], team.rank()), watch);
  }
  if (uses_network) {
    std::vector<int> far = all;
    std::erase_if(far, is_near);
    mesh_ = std::make_unique<Mesh>(far, watch);
  }
  if (!uses_network) {
    name_ = "shm";
    transport_ = std::make_unique<ShmTransport>(*segment_, team);
  } else if (!shares_memory) {
    name_ = "gloo";
    transport_ = std::make_unique<NetworkTransport>(*mesh_, Roster(all, team.rank()));
  } else {
    name_ = "shm+gloo";
    transport_ =
        std::make_unique<TwoLevelTransport>(Roster(all, team.rank()), hosts, *segment_, *mesh_, team);
  }
  collectives_.emplace(*transport_);

  messenger_ =
      std::make_unique<Messenger>(team, segment_ ? &segment_->own_doorbell() : nullptr, uses_network);
  for (const int rank : all) {
    if (rank == team.rank()) {
      messenger_->connect(nullptr);
    } else if (is_near(rank)) {
      messenger_->connect(make_shm_pipe(*segment_, hosts.index_of[rank], uses_network ? &team : nullptr));
    } else {
      messenger_->connect(
          make_socket_pipe(mesh_->take_transfer_socket(rank)),
          make_gloo_courier(mesh_->gloo(), team, rank, [to = messenger_.get()] { to->wake(); }));
    }
  }
}

CpuBackend::~CpuBackend() = default;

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

}  // namespace collectives::detail
