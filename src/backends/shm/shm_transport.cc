#include "backends/shm/shm_transport.h"

#include "channels/shm/shared_copy.h"

namespace collectives::detail {

namespace {

template <class Span>
std::size_t total_size(std::span<const Span> blocks) {
  std::size_t total = 0;
  for (const Span& block : blocks) total += block.size();
  return total;
}

}  // namespace

ShmTransport::ShmTransport(const Segment& segment, Team& team)
    : FlatTransport(segment.roster(), shm_inline_bytes(segment.roster().size)),
      segment_(segment),
      rounds_(segment, team),
      share_bytes_(shm_share_bytes(size())),
      traffic_(team.traffic()),
      records_(size()) {}

Records& ShmTransport::gather_records(const Signature& call, Bytes payload, Watch& watch) {
  Rounds::Header& header = rounds_.next_header();
  // The first line is written last and all at once, since readers that spin on it keep taking it away.
  if (payload.size() > header.payload.size()) {
    const Bytes rest = payload.subspan(header.payload.size());
    if (size() == 2 && call.kind == OpKind::broadcast) {
      segment_.signals(rank()).handover.write(next_data(), rest);
    } else {
      copy_to_shared(next_data(), rest);
    }
  }
  copy_bytes(header.payload.data(), slice(payload, 0, header.payload.size()));
  copy_words(header.call, call);
  rounds_.publish();
  for (int other = 0; other < size(); ++other) {
    const std::byte* slot = rounds_.coming_slot(other);
    records_.calls[other] = &reinterpret_cast<const Rounds::Header*>(slot)->call;
    records_.payloads[other] = slot + offsetof(Rounds::Header, payload);
  }
  // A rank never reads its own slot: by now that may have moved to a reader's cache.
  records_.calls[rank()] = &call;
  records_.payloads[rank()] = payload.data();
  // Only the root of a broadcast has a payload, and otherwise the others' are about as long as this one.
  const bool receives_broadcast = call.kind == OpKind::broadcast && payload.empty();
  const std::size_t expected = receives_broadcast ? call.count * size_of(call.data_type()) : payload.size();
  // A long copy is a string move, which prefetching only held up: 1.2 times for 4 and 8 KiB on an EPYC.
  rounds_.await(watch, receives_broadcast && expected > 2 * kib ? 0 : expected);
  return records_;
}

void ShmTransport::done_with(Bytes part) noexcept {
  if (size() != 2) return;  // other ranks may still be reading
  // The first line may be the header.
  segment_.signals(peer()).handover.give_back(
      slice(part, -reinterpret_cast<std::uintptr_t>(part.data()) % cache_line, SIZE_MAX));
}

// A pair that trades its slots changes those lines anyway, if both have something to send.
void ShmTransport::give_back_share(int from, std::size_t read, std::size_t staged) const noexcept {
  if (from != rank() && (size() > 2 || staged == 0)) give_back_lines({last_data(from, rank()), read});
}

void ShmTransport::stage(std::byte* to, Bytes from) noexcept {
  traffic_.shared_bytes_written += from.size();
  copy_to_shared(to, from);
}

void ShmTransport::fetch(MutableBytes to, const std::byte* from) noexcept {
  traffic_.shared_bytes_read += to.size();
  deliver(to.data(), {from, to.size()});
}

void ShmTransport::deliver(std::byte* to, Bytes from, Bytes upcoming) const noexcept {
  if (!past_cache_ || to == from.data()) return copy_bytes(to, from);
  copy_past_cache(to, from, upcoming);
  finish_copies_past_cache();
}

void ShmTransport::deliver(const Reduction& reduction, std::span<const std::byte*> inputs, MutableBytes out,
                           Bytes upcoming, SideCopy refill) const noexcept {
  const std::size_t element = size_of(reduction.type);
  if (!past_cache_) return detail::reduce(reduction, inputs, out.size() / element, out.data(), refill);
  constexpr std::size_t step = 1 * kib;  // 4 KiB was 5% slower on an EPYC
  alignas(cache_line) std::array<std::byte, step> result;
  for (std::size_t at = 0; at < out.size(); at += step) {
    const std::size_t bytes = slice(out, at, step).size();
    detail::reduce(reduction, inputs, bytes / element, result.data(), refill);
    copy_past_cache(&out[at], {result.data(), bytes}, slice(upcoming, at, step));
    for (const std::byte*& input : inputs) input += bytes;
    if (refill.to != nullptr) refill = {refill.to + bytes, refill.from + bytes};
  }
  finish_copies_past_cache();
}

template <class InputFor>
bool ShmTransport::open_views(InputFor input_for, Watch& watch) {
  using Location = SharedRegions::Location;
  const SharedRegions& regions = segment_.regions();
  views_.clear();
  if (!regions.ever_used()) return false;
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) *reinterpret_cast<Location*>(next_data(other)) = regions.locate(input_for(other));
  }
  rounds_.run(watch);
  bool readable = true;
  views_.resize(static_cast<std::size_t>(size()));
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const Location location = *reinterpret_cast<const Location*>(last_data(other, rank()));
    views_[other] = regions.view(other, location);
    readable = readable && (views_[other] || location.allocation == Location::nothing);
  }
  rounds_.next_header().call.count = readable ? 1 : 0;
  rounds_.run(watch);
  for (int other = 0; other < size(); ++other) {
    readable = readable && (other == rank() || rounds_.last_header(other).call.count != 0);
  }
  if (!readable) views_.clear();
  return readable;
}

// Call it after a round that followed the last read, which keeps each owner in the call until its readers
// are done. This second one shows the readers that no owner had given up and reused its memory by then.
void ShmTransport::close_views(Watch& watch) {
  rounds_.run(watch);
  views_.clear();
}

void ShmTransport::copy_from_views(Bytes own, std::span<const MutableBytes> into, Watch& watch) {
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) fetch(into[other], views_[other].get());
  }
  copy_bytes(into[rank()].data(), own.first(into[rank()].size()));
  rounds_.run(watch);
  close_views(watch);
}

void ShmTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) {
  if (size() == 1)
    return detail::reduce(reduction, std::array{in.data()}, out.size() / size_of(reduction.type), out.data());
  const bool direct = open_views([&](int) { return in; }, watch);
  // An input that is read where it lies ends up in the readers' caches, and not in this one.
  past_cache_ = in.size() + out.size() >= past_cache_bytes(size()) && (direct || out.data() != in.data());
  if (direct || size() != 2) return reduce_shares(reduction, in, out, watch);
  // Two ranks move as much between them by swapping their inputs as by swapping shares and results.
  root == everyone ? swap_and_reduce(reduction, in, in, out, watch)
                   : reduce_at_one(reduction, in, out, watch);
}

// Each rank reduces a share of every chunk. Chunks overlap, so each costs one round: a rank hands out
// chunk c, reduces its share of chunk c - 1, and after the round collects the others' results for that.
void ShmTransport::reduce_shares(const Reduction& reduction, Bytes in, MutableBytes out, Watch& watch) {
  const bool direct = !views_.empty();
  const std::size_t step = share_bytes_ * static_cast<std::size_t>(size());
  const auto share = [&](auto bytes, std::size_t offset, int owner) {
    return share_of(slice(bytes, offset, step), owner, size());
  };
  for (std::size_t offset = direct ? step : 0; offset < in.size() + step; offset += step) {
    for (int other = 0; other < size() && !direct; ++other) {
      if (other != rank()) stage(next_data(other), share(in, offset, other));
    }
    if (offset > 0) {
      const Bytes own = share(in, offset - step, rank());
      const auto from = [&](int other) {
        return direct ? views_[other].get() + (own.data() - in.data()) : last_data(other, rank());
      };
      const MutableBytes own_out = share(out, offset - step, rank());
      const std::size_t count = own.size() / size_of(reduction.type);
      if (out.empty() || past_cache_) {
        detail::reduce(reduction, operands(own, from), count, next_data(rank()));
        deliver(own_out.data(), {next_data(rank()), own_out.size()}, share(in, offset, rank()));
      } else {
        detail::reduce(reduction, operands(own, from), count, own_out.data());
        stage(next_data(rank()), own_out);
      }
      for (int other = 0; other < size() && !direct; ++other) give_back_share(other, own.size(), own.size());
    }
    rounds_.run(watch);
    for (int other = 0; other < size() && offset > 0; ++other) {
      const MutableBytes result = share(out, offset - step, other);
      if (other != rank()) fetch(result, last_data(other, other));
    }
  }
  if (direct) close_views(watch);
}

void ShmTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                                  Watch& watch) {
  past_cache_ =
      total_size(blocks) + out.size() >= past_cache_bytes(size()) && out.data() != blocks[rank()].data();
  if (open_views([&](int other) { return blocks[other]; }, watch)) {
    deliver(reduction, operands(blocks[rank()], [&](int other) { return views_[other].get(); }), out, {});
    rounds_.run(watch);
    return close_views(watch);
  }
  if (size() == 2 && blocks[0].size() == blocks[1].size())
    return swap_and_reduce(reduction, blocks[peer()], blocks[rank()], out, watch);
  for (std::size_t offset = 0, end = longest(blocks); offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) stage(next_data(other), slice(blocks[other], offset, share_bytes_));
    }
    rounds_.run(watch);
    const Bytes own = slice(blocks[rank()], offset, share_bytes_);
    deliver(reduction, operands(own, [&](int other) { return last_data(other, rank()); }),
            slice(out, offset, share_bytes_), slice(blocks[rank()], offset + share_bytes_, share_bytes_));
    for (int other = 0; other < size(); ++other) {
      give_back_share(other, own.size(), slice(blocks[other], offset, share_bytes_).size());
    }
  }
}

void ShmTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& watch) {
  past_cache_ = out.size() >= past_cache_bytes(size());
  if (open_views([&](int) { return in; }, watch)) {
    fetch(out, views_[root].get());
    rounds_.run(watch);
    return close_views(watch);
  }
  if (size() == 2) return copy_to_one(in, out, watch);
  for (std::size_t offset = 0; offset < in.size() + out.size(); offset += share_bytes_) {
    stage(next_data(), slice(in, offset, share_bytes_));
    rounds_.run(watch);
    fetch(slice(out, offset, share_bytes_), last_data(root));
  }
}

void ShmTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  past_cache_ = mine.size() + total_size(into) >= past_cache_bytes(size());
  if (open_views([&](int) { return mine; }, watch)) return copy_from_views(mine, into, watch);
  if (size() == 2 && mine.size() == into[peer()].size())
    return swap_and_copy(mine, into[peer()], mine, into[rank()], watch);
  for (std::size_t offset = 0, end = std::max(mine.size(), longest(into)); offset < end;
       offset += share_bytes_) {
    const Bytes own = slice(mine, offset, share_bytes_);
    stage(next_data(), own);
    rounds_.publish();
    if (!into[rank()].empty())
      deliver(slice(into[rank()], offset, 0).data(), own, slice(mine, offset + share_bytes_, share_bytes_));
    rounds_.await(watch);
    for (int other = 0; other < size(); ++other) {
      const MutableBytes piece = slice(into[other], offset, share_bytes_);
      if (other != rank()) fetch(piece, last_data(other));
    }
  }
}

// A rank knows only its own sizes, so each says in its header how far its blocks reach.
void ShmTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) {
  past_cache_ = total_size(to) + total_size(from) >= past_cache_bytes(size());
  if (open_views([&](int other) { return to[other]; }, watch))
    return copy_from_views(to[rank()], from, watch);
  if (size() == 2 && to[peer()].size() == from[peer()].size()) {
    const bool keeps_as_much = to[rank()].size() == to[peer()].size();
    swap_and_copy(to[peer()], from[peer()], to[rank()], keeps_as_much ? from[rank()] : MutableBytes(), watch);
    return deliver(from[rank()].data(), keeps_as_much ? Bytes() : to[rank()]);
  }
  std::size_t end = std::max<std::size_t>(longest(to), 1);
  rounds_.next_header().call.count = end;
  for (std::size_t offset = 0; offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) stage(next_data(other), slice(to[other], offset, share_bytes_));
    }
    rounds_.publish();
    deliver(slice(from[rank()], offset, 0).data(), slice(to[rank()], offset, share_bytes_));
    rounds_.await(watch);
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      if (offset == 0) end = std::max(end, rounds_.last_header(other).call.count);
      const MutableBytes piece = slice(from[other], offset, share_bytes_);
      fetch(piece, last_data(other, rank()));
      give_back_share(other, piece.size(), slice(to[other], offset, share_bytes_).size());
    }
  }
}

}  // namespace collectives::detail
