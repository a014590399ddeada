#include "backends/shm/shm_transport.h"

#include "backends/cpu/tuning.h"

namespace collectives::detail {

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
      pointers_(static_cast<std::size_t>(size())),
      subscription_(team.subscribe([&segment] { segment.round_doorbell().ring(); })) {
  static_assert(sizeof(Header) == cache_line);
}

inline ShmTransport::Header& ShmTransport::next_header() const noexcept {
  return *reinterpret_cast<Header*>(segment_.slot(rank(), round_ + 1));
}

inline const ShmTransport::Header& ShmTransport::last_header(int rank) const noexcept {
  return *reinterpret_cast<const Header*>(segment_.slot(rank, round_));
}

inline std::byte* ShmTransport::next_data(int share) const noexcept {
  return segment_.slot(rank(), round_ + 1) + sizeof(Header) + static_cast<std::size_t>(share) * share_bytes_;
}

inline const std::byte* ShmTransport::last_data(int rank, int share) const noexcept {
  return segment_.slot(rank, round_) + sizeof(Header) + static_cast<std::size_t>(share) * share_bytes_;
}

inline void ShmTransport::run_round(Watch& watch) {
  next_header().round.store(round_ + 1, std::memory_order_release);
  ++round_;
  for (int other = 0; other < size(); ++other) {
    if (other != rank() && last_header(other).round.load(std::memory_order_acquire) != round_) {
      await(other, watch);
    }
  }
  // Nobody can go on before the last rank has arrived, and that one gets here without sleeping.
  segment_.round_doorbell().ring();
}

void ShmTransport::await(int rank, Watch& watch) {
  const std::atomic<std::uint64_t>& flag = last_header(rank).round;
  const auto arrived = [&, round = round_] { return flag.load(std::memory_order_acquire) == round; };
  for (Backoff backoff(crowded_); backoff.pause();) {
    if (arrived()) return;
  }
  Doorbell& doorbell = segment_.round_doorbell();
  for (std::uint32_t ticket = doorbell.arm(); !arrived(); ticket = doorbell.arm()) {
    doorbell.sleep(ticket, watch.poll(team_rank(rank)));
  }
  watch.progressed();
}

Records ShmTransport::gather_records(const Signature& call, Bytes payload, Watch& watch) {
  Header& header = next_header();
  // The first line is written last and all at once, since readers that spin on it keep taking it away.
  copy_bytes(next_data(), slice(payload, header.payload.size(), SIZE_MAX));
  copy_bytes(header.payload.data(), slice(payload, 0, header.payload.size()));
  header.call = call;
  run_round(watch);
  for (int other = 0; other < size(); ++other) {
    pointers_[other] = segment_.slot(other, round_) + offsetof(Header, payload);
  }
  return pointers_;
}

void ShmTransport::reduce_share(const Reduction& reduction, Bytes own, std::byte* out, std::byte* copy) {
  if (own.empty()) return;
  for (int other = 0; other < size(); ++other) pointers_[other] = last_data(other, rank());
  pointers_[rank()] = own.data();
  detail::reduce(reduction, pointers_, own.size() / size_of(reduction.type), out, copy);
}

// Each rank reduces a share of every chunk. Three chunks are in flight, so each costs one round: a rank
// hands out chunk c, reduces its share of chunk c - 1, and collects the results of chunk c - 2.
void ShmTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int /*root*/,
                          Watch& watch) {
  const std::size_t step = share_bytes_ * static_cast<std::size_t>(size());
  const auto share = [&](auto bytes, std::size_t offset, int owner) {
    return share_of(slice(bytes, offset, step), owner, size());
  };
  for (std::size_t offset = 0; offset < in.size() + step; offset += step) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) copy_bytes(next_data(other), share(in, offset, other));
    }
    if (offset > 0) {
      reduce_share(reduction, share(in, offset - step, rank()), next_data(rank()),
                   out.empty() ? nullptr : share(out, offset - step, rank()).data());
    }
    run_round(watch);
    for (int other = 0; other < size() && offset > 0; ++other) {
      const MutableBytes result = share(out, offset - step, other);
      if (other != rank()) copy_bytes(result.data(), {last_data(other, other), result.size()});
    }
  }
}

void ShmTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks, MutableBytes out,
                                  Watch& watch) {
  for (std::size_t offset = 0, end = longest(blocks); offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) copy_bytes(next_data(other), slice(blocks[other], offset, share_bytes_));
    }
    run_round(watch);
    reduce_share(reduction, slice(blocks[rank()], offset, share_bytes_), slice(out, offset, 0).data(),
                 nullptr);
  }
}

void ShmTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& watch) {
  for (std::size_t offset = 0; offset < in.size() + out.size(); offset += share_bytes_) {
    copy_bytes(next_data(), slice(in, offset, share_bytes_));
    run_round(watch);
    const MutableBytes piece = slice(out, offset, share_bytes_);
    copy_bytes(piece.data(), {last_data(root), piece.size()});
  }
}

void ShmTransport::spread(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  for (std::size_t offset = 0, end = std::max(mine.size(), longest(into)); offset < end;
       offset += share_bytes_) {
    const Bytes own = slice(mine, offset, share_bytes_);
    copy_bytes(next_data(), own);
    run_round(watch);
    for (int other = 0; other < size(); ++other) {
      const MutableBytes piece = slice(into[other], offset, share_bytes_);
      copy_bytes(piece.data(), {other == rank() ? own.data() : last_data(other), piece.size()});
    }
  }
}

// A rank knows only its own sizes, so each says in its header how far its blocks reach.
void ShmTransport::deal(std::span<const Bytes> to, std::span<const MutableBytes> from, Watch& watch) {
  std::size_t end = std::max<std::size_t>(longest(to), 1);
  next_header().call.count = end;
  for (std::size_t offset = 0; offset < end; offset += share_bytes_) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank()) copy_bytes(next_data(other), slice(to[other], offset, share_bytes_));
    }
    run_round(watch);
    for (int other = 0; other < size(); ++other) {
      if (offset == 0) end = std::max(end, last_header(other).call.count);
      const MutableBytes piece = slice(from[other], offset, share_bytes_);
      const std::byte* source =
          other == rank() ? slice(to[other], offset, 0).data() : last_data(other, rank());
      copy_bytes(piece.data(), {source, piece.size()});
    }
  }
}

}  // namespace collectives::detail
