#include "groups/shared_memory.h"

#include <collectives/communicator.h>

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/wire.h"
#include "groups/group.h"

namespace collectives {

detail::Regions detail::share_regions(std::span<const int> peers, std::size_t bytes, Mapping::Use own_use,
                                      Mapping::Use peers_use, Watch& watch) {
  constexpr std::uint64_t topic = hash_text("share_with");
  Team& team = watch.team();
  // An empty file cannot be mapped.
  const auto mapped = [](std::size_t length) { return std::max<std::size_t>(length, 1); };
  const Fd file = make_memory_file(mapped(bytes));
  Regions regions;
  regions[team.rank()] = {Mapping(file, mapped(bytes), own_use), bytes};
  for (const int peer : peers) team.send(peer, topic, encode(bytes), file.get());
  for (const int peer : peers) {
    const auto mail = team.receive(peer, topic, watch);
    if (!mail.fd) throw_errno("receive shared memory", EMFILE);
    const auto length = WireReader(mail.body).get<std::size_t>();
    regions[peer] = {Mapping(mail.fd, mapped(length), peers_use), length};
  }
  return regions;
}

std::span<const std::byte> SharedMemory::of_peer(int rank) const noexcept {
  for (const auto& [peer, bytes] : peers_) {
    if (peer == rank) return bytes;
  }
  return {};
}

SharedMemory Communicator::allocate_shared(std::size_t bytes, const CallOptions& options) {
  const auto turn = detail::Access::take_turn(*this, detail::OpKind::allocate_shared, options);
  return {cpu_->allocate_shared(bytes, options), bytes};
}

SharedMemory Communicator::share_with(std::span<const int> peers, std::size_t bytes,
                                      const CallOptions& options) {
  using Use = detail::Mapping::Use;
  constexpr std::size_t most_bytes = std::size_t{1} << 46;
  const detail::Signature call{.kind = detail::OpKind::share_with};
  const auto turn = detail::Access::take_turn(*this, call.kind, options);
  detail::Team& team = cpu_->team();
  SharedMemory memory;
  cpu_->perform(call, cpu_->admit(call, {}, options), [&](detail::Watch& watch) {
    if (bytes > most_bytes) {
      detail::throw_invalid("the size is {} bytes, but can be at most {}", bytes, most_bytes);
    }
    std::set<int> local_peers;
    for (const int peer : peers) {
      if (peer < 0 || peer >= size() || peer == rank()) {
        detail::throw_invalid("a peer is {}, but must be another rank, from 0 to {}", peer, size() - 1);
      }
      if (team.member(peer).host == team.member(rank()).host) local_peers.insert(peer);
    }
    const auto regions = std::make_shared<detail::Regions>(detail::share_regions(
        std::vector(local_peers.begin(), local_peers.end()), bytes, Use::by_caller, Use::read_only, watch));
    memory = {{regions, regions->at(rank()).mapping.data()}, bytes};
    for (const int peer : local_peers)
      memory.peers_.emplace_back(peer, std::span(regions->at(peer).mapping.data(), regions->at(peer).bytes));
  });
  return memory;
}

}  // namespace collectives
