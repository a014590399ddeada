// What ShmTransport does between two ranks, where each slot has one reader.
#include "backends/shm/shm_transport.h"

namespace collectives::detail {

// A rank writes each piece into the cache lines from which it reads the peer's, in the same pass. So a line
// carries data on every trip between the cores. Two pieces are under way, so a flag has come before it is
// needed. On an EPYC that made 128 KiB and more 1.3 times as fast as copying and reading in turn.
//
// take(offset, bytes, from, refill) consumes `bytes` of the peer's.
template <class Take>
void ShmTransport::swap_with_peer(Bytes given, Watch& watch, Take take) {
  const std::size_t step = shm_swap_bytes(given.size(), segment_.second_level_cache());
  const auto send = [&](Bytes piece, std::uint64_t number) {
    if (piece.empty()) return;
    stage(segment_.swap_buffer(rank(), number), piece);
    rounds_.publish();
  };
  send(slice(given, 0, step), pieces_swapped_);
  send(slice(given, step, step), pieces_swapped_ + 1);
  for (std::size_t offset = 0; offset < given.size(); offset += step, ++pieces_swapped_) {
    rounds_.await(watch);
    std::byte* const buffer = segment_.swap_buffer(peer(), pieces_swapped_);
    const std::size_t bytes = slice(given, offset, step).size();
    const Bytes later = slice(given, offset + 2 * step, step);
    if (later.size() == bytes) {
      take(offset, bytes, buffer, SideCopy{buffer, later.data()});
      traffic_.shared_bytes_written += bytes;
      rounds_.publish();
    } else {
      take(offset, bytes, buffer, SideCopy{});
      send(later, pieces_swapped_ + 2);
    }
  }
}

void ShmTransport::swap_and_reduce(const Reduction& reduction, Bytes given, Bytes own, MutableBytes out,
                                   Watch& watch) {
  swap_with_peer(given, watch,
                 [&](std::size_t offset, std::size_t bytes, const std::byte* from, SideCopy refill) {
                   deliver(reduction, operands(own.subspan(offset, bytes), [&](int) { return from; }),
                           out.subspan(offset, bytes), slice(given, offset + 3 * bytes, bytes), refill);
                 });
}

void ShmTransport::swap_and_copy(Bytes given, MutableBytes out, Bytes own, MutableBytes own_out,
                                 Watch& watch) {
  traffic_.shared_bytes_read += out.size();
  const bool copies_own = !own_out.empty() && own_out.data() != own.data();
  swap_with_peer(
      given, watch, [&](std::size_t offset, std::size_t bytes, const std::byte* from, SideCopy refill) {
        std::byte* const to = &out[offset];
        if (past_cache_) {
          constexpr Reduction copy{DataType::uint8, ReduceOp::bit_or};  // of one input
          deliver(copy, {&from, 1}, {to, bytes}, slice(given, offset + 3 * bytes, bytes), refill);
          if (copies_own)
            deliver(&own_out[offset], own.subspan(offset, bytes), slice(own, offset + bytes, bytes));
          return;
        }
        copy_in_step({to, from}, refill, copies_own ? SideCopy{&own_out[offset], &own[offset]} : SideCopy{},
                     bytes);
      });
}

// One rank has `given`, and the other wants as many bytes. It calls take(offset, piece).
template <class Take>
void ShmTransport::hand_over(Bytes given, std::size_t wanted, Watch& watch, Take take) {
  const std::size_t total = given.size() + wanted;
  const std::size_t step = shm_handover_bytes(total);
  Handover& handover = segment_.signals(wanted == 0 ? rank() : peer()).handover;
  traffic_.shared_bytes_written += given.size();
  for (std::size_t offset = 0; offset < total; offset += step) {
    handover.write(next_data(), slice(given, offset, step));
    rounds_.run(watch);
    if (wanted == 0) continue;
    const Bytes piece(last_data(peer()), std::min(step, total - offset));
    take(offset, piece);
    handover.give_back(piece);
  }
}

void ShmTransport::reduce_at_one(const Reduction& reduction, Bytes in, MutableBytes out, Watch& watch) {
  hand_over(out.empty() ? in : Bytes(), out.size(), watch, [&](std::size_t offset, Bytes piece) {
    deliver(reduction, operands(in.subspan(offset, piece.size()), [&](int) { return piece.data(); }),
            out.subspan(offset, piece.size()), slice(in, offset + piece.size(), piece.size()));
  });
}

void ShmTransport::copy_to_one(Bytes in, MutableBytes out, Watch& watch) {
  hand_over(in, out.size(), watch,
            [&](std::size_t offset, Bytes piece) { fetch(out.subspan(offset, piece.size()), piece.data()); });
}

}  // namespace collectives::detail
