#include <collectives/communicator.h>

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/wire.h"
#include "groups/group.h"

namespace collectives {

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
  using detail::Mapping;
  constexpr std::uint64_t topic = detail::hash_text("share_with");
  constexpr std::size_t most_bytes = std::size_t{1} << 46;
  const detail::Signature call{.kind = detail::OpKind::share_with};
  const auto turn = detail::Access::take_turn(*this, call.kind, options);
  detail::Team& team = cpu_->team();
  const auto regions = std::make_shared<std::vector<Mapping>>();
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
    // An empty file cannot be mapped.
    const auto mapped = [](std::size_t length) { return std::max<std::size_t>(length, 1); };
    const detail::Fd file = detail::make_memory_file(mapped(bytes));
    memory = {{regions, regions->emplace_back(file, mapped(bytes), Mapping::Use::by_caller).data()}, bytes};
    for (const int peer : local_peers) team.send(peer, topic, detail::encode(bytes), file.get());
    for (const int peer : local_peers) {
      const auto mail = team.receive(peer, topic, watch);
      if (!mail.fd) detail::throw_errno("receive shared memory", EMFILE);
      const auto length = detail::WireReader(mail.body).get<std::size_t>();
      const Mapping& region = regions->emplace_back(mail.fd, mapped(length), Mapping::Use::read_only);
      memory.peers_.emplace_back(peer, std::span(region.data(), length));
    }
  });
  return memory;
}

}  // namespace collectives
