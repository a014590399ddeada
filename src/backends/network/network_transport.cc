#include "backends/network/network_transport.h"

#include "channels/tuning.h"

namespace collectives::detail {
namespace {

/// Its payload follows, padded to keep the next one aligned.
struct RecordHeader {
  std::uint64_t padded_length;
  Signature call;
};

constexpr std::size_t first_record = sizeof(std::uint64_t);  // after the room for Mesh::pass_on()'s length

std::size_t record_after(const std::vector<std::byte>& records, std::size_t offset) {
  return offset + sizeof(RecordHeader) +
         reinterpret_cast<const RecordHeader*>(&records[offset])->padded_length;
}

}  // namespace

NetworkTransport::NetworkTransport(Exchange& mesh, const Roster& roster)
    : FlatTransport(roster, network_inline_bytes(roster.size)),
      mesh_(mesh),
      share_bytes_(network_share_bytes(size())),
      records_(size()) {}

// Bruck's all-gather: a rank holds the records of the ranks that follow it, twice as many after each round.
Records& NetworkTransport::gather_records(const Signature& call, Bytes payload, Watch& watch) {
  const RecordHeader header{round_up(payload.size(), alignof(RecordHeader)), call};
  const Bytes header_bytes = std::as_bytes(std::span(&header, 1));
  packed_.resize(first_record);
  packed_.insert(packed_.end(), header_bytes.begin(), header_bytes.end());
  packed_.insert(packed_.end(), payload.begin(), payload.end());
  packed_.resize(record_after(packed_, first_record));
  for (int held = 1; held < size(); held *= 2) {
    std::size_t end = first_record;
    for (int left = std::min(held, size() - held); left > 0; --left) end = record_after(packed_, end);
    std::uint64_t length = end - first_record;
    std::memcpy(packed_.data(), &length, sizeof length);
    mesh_.send(team_rank((rank() + size() - held) % size()), std::span(packed_).first(end));
    const int from = team_rank((rank() + held) % size());
    mesh_.receive(from, std::as_writable_bytes(std::span(&length, 1)));
    mesh_.await_receives();
    std::vector<std::byte> more(length);
    mesh_.receive(from, more);
    mesh_.await_all();
    watch.progressed();
    packed_.insert(packed_.end(), more.begin(), more.end());
  }
  std::size_t offset = first_record;
  for (int step = 0; step < size(); ++step, offset = record_after(packed_, offset)) {
    const int owner = (rank() + step) % size();
    records_.calls[owner] = &reinterpret_cast<const RecordHeader*>(&packed_[offset])->call;
    records_.payloads[owner] = packed_.data() + offset + sizeof(RecordHeader);
  }
  return records_;
}

MutableBytes NetworkTransport::scratch(int rank, std::size_t bytes) {
  if (!scratch_)
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(share_bytes_ * records_.payloads.size());
  return {&scratch_[share_bytes_ * static_cast<std::size_t>(rank)], bytes};
}

void NetworkTransport::reduce_share(const Reduction& reduction, Bytes own, std::byte* out) {
  if (own.empty()) return;
  for_each_peer([&](int peer) { records_.payloads[peer] = scratch(peer, 0).data(); });
  records_.payloads[rank()] = own.data();
  detail::reduce(reduction, records_.payloads, own.size() / size_of(reduction.type), out);
}

// The results of one chunk travel with the inputs of the next.
void NetworkTransport::reduce(const Reduction& reduction, Bytes in, MutableBytes out, int root,
                              Watch& watch) {
  const std::size_t step = share_bytes_ * static_cast<std::size_t>(size());
  for (std::size_t offset = 0; offset < in.size(); offset += step) {
    const Bytes chunk = slice(in, offset, step);
    const MutableBytes results = slice(out, offset, step);
    const Bytes own = share_of(chunk, rank(), size());
    for_each_peer([&](int peer) {
      send(peer, share_of(chunk, peer, size()));
      receive(peer, scratch(peer, own.size()));
    });
    (mesh_.await_all(), watch.progressed());
    const MutableBytes result = out.empty() ? scratch(rank(), own.size()) : share_of(results, rank(), size());
    reduce_share(reduction, own, result.data());
    for_each_peer([&](int peer) {
      if (root == everyone || root == peer) send(peer, result);
      receive(peer, share_of(results, peer, size()));
    });
  }
  (mesh_.await_all(), watch.progressed());
}

void NetworkTransport::reduce_scatter(const Reduction& reduction, std::span<const Bytes> blocks,
                                      MutableBytes out, Watch& watch) {
  for (std::size_t offset = 0, end = longest(blocks); offset < end; offset += share_bytes_) {
    const Bytes own = slice(blocks[rank()], offset, share_bytes_);
    for_each_peer([&](int peer) {
      send(peer, slice(blocks[peer], offset, share_bytes_));
      receive(peer, scratch(peer, own.size()));
    });
    (mesh_.await_all(), watch.progressed());
    reduce_share(reduction, own, slice(out, offset, 0).data());
  }
}

// The root gives each other rank a share to pass on, so it sends the data only once.
void NetworkTransport::broadcast(Bytes in, MutableBytes out, int root, Watch& watch) {
  const auto share = [&](auto bytes, int holder) {
    return share_of(bytes, (holder + size() - root - 1) % size(), size() - 1);
  };
  if (rank() == root) {
    for_each_peer([&](int peer) { send(peer, share(in, peer)); });
    return (mesh_.await_all(), watch.progressed());
  }
  receive(root, share(out, rank()));
  (mesh_.await_all(), watch.progressed());
  for_each_peer([&](int peer) {
    if (peer == root) return;
    send(peer, share(out, rank()));
    receive(peer, share(out, peer));
  });
  (mesh_.await_all(), watch.progressed());
}

void NetworkTransport::all_gather(Bytes mine, std::span<const MutableBytes> into, Watch& watch) {
  for_each_peer([&](int peer) {
    send(peer, mine);
    receive(peer, into[peer]);
  });
  (mesh_.await_all(), watch.progressed());
  if (!into[rank()].empty()) copy_bytes(into[rank()].data(), mine);
}

void NetworkTransport::all_to_all(std::span<const Bytes> to, std::span<const MutableBytes> from,
                                  Watch& watch) {
  for_each_peer([&](int peer) {
    send(peer, to[peer]);
    receive(peer, from[peer]);
  });
  (mesh_.await_all(), watch.progressed());
  copy_bytes(from[rank()].data(), to[rank()]);
}

}  // namespace collectives::detail
