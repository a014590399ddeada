// Each rank reduces a share of the message, a segment at a time as the others' inputs arrive. So the bytes
// are still in its cache, and the links carry the next segment meanwhile.
#include "algorithms/clique_reduction.h"

#include "algorithms/shares.h"

namespace collectives::detail::algorithms {
namespace {

/// `input_for(rank, step)` is this rank's input for that rank's segment, and is empty past the last step.
/// Each of this rank's segments is reduced to out_for(step), and then after(step) is called.
template <class InputFor, class OutFor, class After>
void reduce_segments(const Peers& peers, const Reduction& reduction, std::size_t steps, InputFor input_for,
                     OutFor out_for, After after) {
  const auto send_inputs = [&](std::size_t step) {
    peers.for_each_other(peers.all(), [&](int peer) { peers.send(peer, input_for(peer, step)); });
  };
  const std::size_t stride = round_up(input_for(peers.rank(), 0).size(), cache_line);
  const TemporaryBuffer inbox(stride * static_cast<std::size_t>(peers.size()));
  send_inputs(0);
  for (std::size_t step = 0; step < steps; ++step) {
    send_inputs(step + 1);
    const Bytes own = input_for(peers.rank(), step);
    std::array<const std::byte*, most_direct_ranks> inputs{};
    inputs[peers.rank()] = own.data();
    peers.for_each_other(peers.all(), [&](int peer) {
      const MutableBytes slot = inbox.bytes().subspan(stride * static_cast<std::size_t>(peer), own.size());
      peers.receive(peer, slot);
      inputs[peer] = slot.data();
    });
    peers.await_receives();
    detail::reduce(reduction, std::span(inputs).first(peers.size()), own.size() / size_of(reduction.type),
                   out_for(step));
    after(step);
  }
}

}  // namespace

// A rank sends inputs 0, inputs 1, results 0, inputs 2, results 1, and so on. In place, a result may be noted
// for memory whose input is still to be sent, but it cannot arrive before that has gone.
void reduce_in_clique(const Peers& peers, const Reduction& reduction, Bytes in, MutableBytes out, int root) {
  const std::size_t element = size_of(reduction.type);
  const std::size_t chunk_bytes = clique_chunk_bytes(peers.size());
  const std::size_t steps = (in.size() + chunk_bytes - 1) / chunk_bytes;
  const auto segment_of = [&](auto message, int rank, std::size_t step) {
    const auto chunk = slice(message, step * chunk_bytes, chunk_bytes);
    const Interval share = Shares(chunk.size() / element, element).at(rank, peers.size());
    return chunk.subspan(share.begin * element, share.size() * element);
  };
  // Away from the root, results wait in a ring. The root has a step's results before it sends its inputs for
  // the fourth step after that.
  constexpr std::size_t ring_steps = 4;
  const TemporaryBuffer ring(out.empty() ? std::min(steps, ring_steps) * segment_bytes : 0);
  const auto own_result = [&](std::size_t step) {
    if (!out.empty()) return segment_of(out, peers.rank(), step);
    return ring.bytes().subspan(step % ring_steps * segment_bytes, segment_of(in, peers.rank(), step).size());
  };
  const auto receive_results = [&](std::size_t step) {
    peers.for_each_other(peers.all(), [&](int peer) { peers.receive(peer, segment_of(out, peer, step)); });
  };
  reduce_segments(
      peers, reduction, steps, [&](int rank, std::size_t step) { return segment_of(in, rank, step); },
      [&](std::size_t step) { return own_result(step).data(); },
      [&](std::size_t step) {
        peers.for_each_other(peers.all(), [&](int peer) {
          if (root == every_rank || root == peer) peers.send(peer, own_result(step));
        });
        if (step > 0) receive_results(step - 1);
        if (step + 1 == steps) receive_results(step);
      });
  peers.await_all();
}

void reduce_scatter_in_clique(const Peers& peers, const Reduction& reduction, std::span<const Bytes> blocks,
                              MutableBytes out) {
  const std::size_t longest = std::ranges::max(blocks, {}, &Bytes::size).size();
  reduce_segments(
      peers, reduction, (longest + segment_bytes - 1) / segment_bytes,
      [&](int rank, std::size_t step) { return slice(blocks[rank], step * segment_bytes, segment_bytes); },
      [&](std::size_t step) { return slice(out, step * segment_bytes, 0).data(); }, [](std::size_t) {});
  peers.await_all();
}

}  // namespace collectives::detail::algorithms
