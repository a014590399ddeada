#include "backends/shm/shm_transport.h"

#include "channels/shm/shared_copy.h"

namespace collectives::detail {

namespace {

/// Fetches the cache lines of `bytes` bytes from `start`, but for the first.
void prefetch(const std::byte* start, std::size_t bytes) {
  for (std::size_t at = cache_line - reinterpret_cast<std::uintptr_t>(start) % cache_line; at < bytes;
       at += cache_line) {
    __builtin_prefetch(start + at);
  }
}

std::size_t total_size(std::span<const MutableBytes> blocks) {
  std::size_t total = 0;
  for (const MutableBytes& block : blocks) total += block.size();
  return total;
}

}  // namespace

/// A slot's first cache line. A call of up to 32 bytes needs no other.
struct ShmTransport::Header {
  std::atomic<std::uint64_t> round;
  Signature call;
  std::array<std::byte, 32> payload;  // runs on into the slot
};

ShmTransport::ShmTransport(const Segment& segment, Team& team)
    : FlatTransport(segment.roster(), shm_inline_bytes(segment.roster().size)),
      segment_(segment),
      share_bytes_(shm_share_bytes(size())),
      crowded_(team.crowded()),
      traffic_(team.traffic()),
      records_(size()),
      subscription_(team.subscribe([&segment] { segment.round_doorbell().ring(); })) {
  static_assert(sizeof(Header) == cache_line);
}

inline std::byte* ShmTransport::slot(int rank, std::uint64_t round) const noexcept {
  return segment_.slot(rank, round ^ skipped_trades_[round & 1]);
}

inline ShmTransport::Header& ShmTransport::next_header() const noexcept {
  return *reinterpret_cast<Header*>(slot(rank(), round_ + 1));
}

inline const ShmTransport::Header& ShmTransport::last_header(int rank) const noexcept {
  return *reinterpret_cast<const Header*>(slot(rank, round_));
}

// A pair of ranks has one reader for each slot. With the same offset both ways, a rank writes the lines it
// read.
inline std::size_t ShmTransport::offset_of(int share) const noexcept {
  return sizeof(Header) + (size() == 2 ? 0 : static_cast<std::size_t>(share) * share_bytes_);
}

inline std::byte* ShmTransport::next_data(int share) const noexcept {
  return slot(rank(), round_ + 1) + offset_of(share);
}

inline const std::byte* ShmTransport::last_data(int rank, int share) const noexcept {
  return slot(rank, round_) + offset_of(share);
}

inline void ShmTransport::publish() noexcept {
  next_header().round.store(round_ + 1, std::memory_order_release);
  ++round_;
}

inline void ShmTransport::run_round(Watch& watch) {
  publish();
  await_all(watch);
}

inline void ShmTransport::await_all(Watch& watch, std::size_t expected) {
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const Header& header = last_header(other);
    // A payload that is asked for with its flag arrives with it, and not one trip between cores later. But
    // asking while its owner writes slows the owner, so only a few lines are asked for that early.
    const auto arrived = [&] {
      if (expected <= 256) prefetch(header.payload.data(), expected);
      return header.round.load(std::memory_order_acquire) == round_;
    };
    for (Backoff backoff(crowded_); !arrived();) {
      if (!backoff.pause()) sleep_until_arrival(other, watch);
    }
    prefetch(header.payload.data(), std::min(expected, 2 * kib));
  }
  // Nobody can go on before the last rank has arrived, and that one gets here without sleeping.
  segment_.round_doorbell().ring();
}

void ShmTransport::sleep_until_arrival(int rank, Watch& watch) {
  const auto arrived = [&] { return last_header(rank).round.load(std::memory_order_acquire) == round_; };
  Doorbell& doorbell = segment_.round_doorbell();
  for (std::uint32_t ticket = doorbell.arm(); !arrived(); ticket = doorbell.arm()) {
    doorbell.sleep(ticket, watch.poll(team_rank(rank)));
  }
  watch.progressed();
}

Records& ShmTransport::gather_records(const Signature& call, Bytes payload, Watch& watch) {
  Header& header = next_header();
  // The first line is written last and all at once, since readers that spin on it keep taking it away.
  copy_to_shared(next_data(), slice(payload, header.payload.size(), SIZE_MAX));
  copy_bytes(header.payload.data(), slice(payload, 0, header.payload.size()));
  copy_words(header.call, call);
  publish();
  records_round_ = round_;
  for (int other = 0; other < size(); ++other) {
    records_.calls[other] = &last_header(other).call;
    records_.payloads[other] = slot(other, round_) + offsetof(Header, payload);
  }
  // A rank never reads its own slot: by now that may have moved to a reader's cache.
  records_.calls[rank()] = &call;
  records_.payloads[rank()] = payload.data();
  // Only the root of a broadcast has a payload, and otherwise the others' are about as long as this one.
  const bool receives_broadcast = call.kind == OpKind::broadcast && payload.empty();
  const std::size_t expected = receives_broadcast ? call.count * size_of(call.data_type()) : payload.size();
  // A long copy is a string move, which prefetching only held up: 1.2 times for 4 and 8 KiB on an EPYC.
  await_all(watch, receives_broadcast && expected > 2 * kib ? 0 : expected);
  return records_;
}

void ShmTransport::done_with(Bytes part) noexcept {
  // Other ranks may still be reading, and the first line may be the header.
  if (size() == 2)
    give_back_lines(slice(part, -reinterpret_cast<std::uintptr_t>(part.data()) % cache_line, SIZE_MAX));
}

// A pair that trades its slots changes those lines anyway, if both have something to send.
inline void ShmTransport::give_back_share(int from, std::size_t read, std::size_t staged) const noexcept {
  if (from != rank() && (size() > 2 || staged == 0)) give_back_lines({last_data(from, rank()), read});
}

inline void ShmTransport::stage(std::byte* to, Bytes from) noexcept {
  traffic_.shared_bytes_written += from.size();
  copy_to_shared(to, from);
}

inline void ShmTransport::fetch(MutableBytes to, const std::byte* from) noexcept {
  traffic_.shared_bytes_read += to.size();
  deliver(to.data(), {from, to.size()});
}

inline void ShmTransport::deliver(std::byte* to, Bytes from, Bytes upcoming) const noexcept {
  if (!past_cache_ || to == from.data()) return copy_bytes(to, from);
  copy_past_cache(to, from, upcoming);
  finish_copies_past_cache();
}

// The round that compared a large call moved no data, so trading its slots would hand each rank the lines
// that are in the other's cache. Every rank gets here after the same round, and either way a slot is free by
// then.
void ShmTransport::skip_empty_trade() noexcept {
  if (records_round_ == round_) skipped_trades_[round_ & 1] ^= 2;
}

template <class InputFor>
bool ShmTransport::open_views(InputFor input_for, Watch& watch) {
  skip_empty_trade();
  using Location = SharedRegions::Location;
  const SharedRegions& regions = segment_.regions();
  views_.clear();
  if (!regions.ever_used()) return false;
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) *reinterpret_cast<Location*>(next_data(other)) = regions.locate(input_for(other));
  }
  run_round(watch);
  bool readable = true;
  views_.resize(static_cast<std::size_t>(size()));
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const Location location = *reinterpret_cast<const Location*>(last_data(other, rank()));
    views_[other] = regions.view(other, location);
    readable = readable && (views_[other] || location.allocation == Location::nothing);
  }
  next_header().call.count = readable ? 1 : 0;
  run_round(watch);
  for (int other = 0; other < size(); ++other) {
    readable = readable && (other == rank() || last_header(other).call.count != 0);
  }
  if (!readable) views_.clear();
  return readable;
}

// Call it after a round that followed the last read, which keeps each owner in the call until its readers
// are done. This second one shows the readers that no owner had given up and reused its memory by then.
void ShmTransport::close_views(Watch& watch) {
  run_round(watch);
  views_.clear();
}

void ShmTransport::copy_from_views(Bytes own, std::span<const MutableBytes> into, Watch& watch) {
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) fetch(into[other], views_[other].get());
  }
  copy_bytes(into[rank()].data(), own.first(into[rank()].size()));
  run_round(watch);
  close_views(watch);
}

template <class From>
void ShmTransport::reduce_with(const Reduction& reduction, Bytes own, From from, std::byte* out) {
  if (own.empty()) return;
  for (int other = 0; other < size(); ++other) {
    records_.payloads[other] = other == rank() ? own.data() : from(other);
  }
  traffic_.shared_bytes_read += own.size() * (records_.payloads.size() - 1);
  detail::reduce(reduction, records_.payloads, own.size() / size_of(reduction.type), out);
}

template <class From>
void ShmTransport::reduce_and_deliver(const Reduction& reduction, Bytes own, From from, std::byte* out,
                                      Bytes upcoming) {
  if (!past_cache_) return reduce_with(reduction, own, from, out);
  constexpr std::size_t step = 8 * kib;  // stays in the first-level cache
  alignas(cache_line) std::array<std::byte, step> result;
  for (std::size_t at = 0; at < own.size(); at += step) {
    const Bytes piece = slice(own, at, step);
    reduce_with(reduction, piece, [&](int other) { return from(other) + at; }, result.data());
    copy_past_cache(out + at, {result.data(), piece.size()}, slice(upcoming, at, step));
  }
  finish_copies_past_cache();
}

void ShmTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root, Watch& watch) {
  const bool direct = open_views([&](int) { return in; }, watch);
  // An input that is read where it lies ends up in the readers' caches, and not in this one.
  past_cache_ = out.size() >= past_cache_bytes && (direct || out.data() != in.data());
  if (!direct && size() <= 2) return reduce_pair(reduction, in, out, root, watch);
  reduce_shares(reduction, in, out, watch);
}

// Two ranks move as much between them by swapping their inputs as by swapping shares and results.
void ShmTransport::reduce_pair(const Reduction& reduction, Bytes in, MutableBytes out, int root,
                               Watch& watch) {
  for (std::size_t offset = 0; offset < in.size(); offset += share_bytes_) {
    const Bytes own = slice(in, offset, share_bytes_);
    if (size() == 2 && root != rank()) stage(next_data(), own);
    run_round(watch);
    if (out.empty()) continue;
    reduce_and_deliver(
        reduction, own, [&](int other) { return last_data(other); }, &out[offset],
        slice(in, offset + share_bytes_, share_bytes_));
    if (size() == 2 && root == rank()) give_back_share(1 - rank(), own.size(), 0);
  }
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
      if (out.empty() || past_cache_) {
        reduce_with(reduction, own, from, next_data(rank()));
        deliver(own_out.data(), {next_data(rank()), own_out.size()}, share(in, offset, rank()));
      } else {
        reduce_with(reduction, own, from, own_out.data());
        stage(next_data(rank()), own_out);
      }
      for (int other = 0; other < size() && !direct; ++other) give_back_share(other, own.size(), own.size());
    }
    run_round(watch);
    for (int other = 0; other < size() && offset > 0; ++other) {
      const MutableBytes result = share(out, offset - step, other);
      if (other != rank()) fetch(result, last_data(other, other));
    }
  }
  if (direct) close_views(watch);
}

void ShmTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                                  Watch& watch) {
  past_cache_ = out.size() >= past_cache_bytes && out.data() != blocks[rank()].data();
  if (open_views([&](int other) { return blocks[other]; }, watch)) {
    reduce_and_deliver(reduction, blocks[rank()], [&](int other) { return views_[other].get(); }, out.data(),
                       {});
    run_round(watch);
    return close_views(watch);
  }
  for (std::size_t offset = 0, end = longest(blocks); offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) stage(next_data(other), slice(blocks[other], offset, share_bytes_));
    }
    run_round(watch);
    const Bytes own = slice(blocks[rank()], offset, share_bytes_);
    reduce_and_deliver(
        reduction, own, [&](int other) { return last_data(other, rank()); }, slice(out, offset, 0).data(),
        slice(blocks[rank()], offset + share_bytes_, share_bytes_));
    for (int other = 0; other < size(); ++other) {
      give_back_share(other, own.size(), slice(blocks[other], offset, share_bytes_).size());
    }
  }
}

void ShmTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& watch) {
  past_cache_ = out.size() >= past_cache_bytes;
  if (open_views([&](int) { return in; }, watch)) {
    fetch(out, views_[root].get());
    run_round(watch);
    return close_views(watch);
  }
  for (std::size_t offset = 0; offset < in.size() + out.size(); offset += share_bytes_) {
    stage(next_data(), slice(in, offset, share_bytes_));
    run_round(watch);
    const MutableBytes piece = slice(out, offset, share_bytes_);
    fetch(piece, last_data(root));
    if (size() == 2) give_back_share(root, piece.size(), 0);
  }
}

void ShmTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  past_cache_ = total_size(into) >= past_cache_bytes;
  if (open_views([&](int) { return mine; }, watch)) return copy_from_views(mine, into, watch);
  for (std::size_t offset = 0, end = std::max(mine.size(), longest(into)); offset < end;
       offset += share_bytes_) {
    const Bytes own = slice(mine, offset, share_bytes_);
    stage(next_data(), own);
    publish();
    if (!into[rank()].empty())
      deliver(slice(into[rank()], offset, 0).data(), own, slice(mine, offset + share_bytes_, share_bytes_));
    await_all(watch);
    for (int other = 0; other < size(); ++other) {
      const MutableBytes piece = slice(into[other], offset, share_bytes_);
      if (other != rank()) fetch(piece, last_data(other));
    }
  }
}

// A rank knows only its own sizes, so each says in its header how far its blocks reach.
void ShmTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) {
  past_cache_ = total_size(from) >= past_cache_bytes;
  if (open_views([&](int other) { return to[other]; }, watch))
    return copy_from_views(to[rank()], from, watch);
  std::size_t end = std::max<std::size_t>(longest(to), 1);
  next_header().call.count = end;
  for (std::size_t offset = 0; offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) stage(next_data(other), slice(to[other], offset, share_bytes_));
    }
    publish();
    deliver(slice(from[rank()], offset, 0).data(), slice(to[rank()], offset, share_bytes_));
    await_all(watch);
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      if (offset == 0) end = std::max(end, last_header(other).call.count);
      const MutableBytes piece = slice(from[other], offset, share_bytes_);
      fetch(piece, last_data(other, rank()));
      give_back_share(other, piece.size(), slice(to[other], offset, share_bytes_).size());
    }
  }
}

}  // namespace collectives::detail
