#include "algorithms/algorithms.h"

namespace collectives::detail::algorithms {

void all_to_all(const Peers& peers, std::span<const Bytes> to, std::span<const MutableBytes> from) {
  peers.for_each_other(peers.all(), [&](int peer) {
    peers.send(peer, to[peer]);
    peers.receive(peer, from[peer]);
  });
  peers.await_all();
  copy_bytes(from[peers.rank()].data(), to[peers.rank()]);
}

}  // namespace collectives::detail::algorithms
