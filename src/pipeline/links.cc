#include "pipeline/links.h"

#include <fmt/core.h>

#include <numeric>

#include "base/names.h"
#include "base/sizes.h"

namespace collectives::detail {
namespace {

/// In a stream, results are not in step with the other messages between the last rank and the first.
constexpr int result_tag = 1;

/// This many results, each an envelope and a small payload, are within the 16 messages of
/// Communicator::eager_bytes().
constexpr std::int64_t most_small_results = 7;
constexpr std::size_t small_result_bytes = 1 * kib;
constexpr std::size_t small_results_room = most_small_results * (Packet::envelope_bytes + small_result_bytes);

/// The transfers of one exchange with one peer.
class TransferList {
 public:
  TransferList(int peer, int tag) : peer_(peer), tag_(tag) {}

  void add(bool is_send, Buffer data) {
    transfers_.at(count_++) = is_send ? Transfer::send(data, peer_, tag_) : Transfer::recv(data, peer_, tag_);
  }
  void run(ProcessGroup& group, const CallOptions& options = {}) {
    if (count_ != 0) group.exchange(std::span(transfers_).first(std::exchange(count_, 0)), options);
  }

 private:
  static constexpr Transfer unused = Transfer::send(ConstBuffer(), 0);

  int peer_;
  int tag_;
  std::array<Transfer, 4> transfers_ = {unused, unused, unused, unused};
  std::size_t count_ = 0;
};

}  // namespace

void StageLinks::connect() {
  const std::array<std::uint8_t, 1> mine = {streams_.device().is_cuda()};
  on_gpu_.resize(group_.size());
  group_.all_gather(mine, on_gpu_);
  arrivals_.connect(group_);
  if (group_.size() > 2 && group_.device_group().backend_name() == "nccl" &&
      std::ranges::count(on_gpu_, 1) != 0) {
    std::vector<int> everyone(group_.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    odd_links_ = group_.split_group({everyone}, {.name = group_.name() + " (odd links)"});
  }
}

void StageLinks::exchange(bool with_next, Packet* out, Packet* in, std::optional<Milliseconds> patience) {
  const int peer = with_next ? group_.next_rank() : group_.prev_rank();
  const int link = with_next ? group_.rank() : peer;
  GroupCoordinator& carrier = odd_links_ && link % 2 == 1 ? *odd_links_ : group_;
  const bool touches_gpu = on_gpu_[peer] != 0 || on_gpu_[group_.rank()] != 0;
  move({peer, with_next ? Arrivals::Channel::next : Arrivals::Channel::previous,
        touches_gpu ? carrier.device_group() : group_.cpu_group()},
       out, in, patience);
}

void StageLinks::move(const Route& route, Packet* out, Packet* in, std::optional<Milliseconds> patience) {
  const bool in_lane = route.channel != Arrivals::Channel::results;
  const bool with_next = route.channel == Arrivals::Channel::next;
  const Stream lane = streams_.lane(with_next);
  const auto track = !in_lane    ? StageMeter::Track::host
                     : with_next ? StageMeter::Track::next_lane
                                 : StageMeter::Track::previous_lane;
  // A large send waits for its receiver anyway. Asking for its word first keeps that out of the transfer
  // time.
  const auto needs_word = [&](const Packet& packet) {
    return in_lane && packet.payload().count() > group_.eager_bytes() &&
           route.payloads.backend_name() != "nccl";
  };
  TransferList transfers(route.peer, in_lane ? 0 : result_tag);
  const auto for_both = [&](const auto& visit) {
    if (out != nullptr) visit(*out, true);
    if (in != nullptr) visit(*in, false);
  };

  const TimePoint start = Clock::now();
  arrivals_.arrive(route.channel);
  if (in != nullptr || needs_word(*out)) arrivals_.await(route.channel);
  for_both([&](Packet& packet, bool is_send) { transfers.add(is_send, packet.envelope()); });
  transfers.run(group_.cpu_group(), {.timeout = patience});
  if (in != nullptr) in->make_room(lane);
  for_both([&](Packet& packet, bool is_send) {
    if (const Buffer rest = packet.rest_of_manifest(); rest.count() != 0) transfers.add(is_send, rest);
  });
  for_both([&](Packet& packet, bool is_send) {
    if (needs_word(packet)) transfers.add(!is_send, Buffer());
  });
  transfers.run(group_.cpu_group());
  meter_.totals.waiting += Clock::now() - start;

  for_both([&](Packet& packet, bool is_send) {
    if (packet.payload().count() == 0) return;
    if (in_lane) packet.acquire(lane);
    transfers.add(is_send, packet.payload());
  });
  const auto carry = [&] { transfers.run(route.payloads, {.stream = lane}); };
  const auto carry_as = [&](Packet& packet, StageMeter::Total* total, const auto& work) {
    meter_.measure(track, total, [&] { return describe(packet, &packet == out, route.peer); }, work);
  };
  carry_as(out != nullptr ? *out : *in, &meter_.totals.transfer,
           [&] { out != nullptr&& in != nullptr ? carry_as(*in, nullptr, carry) : carry(); });
  for_both([&](Packet& packet, bool is_send) {
    if (in_lane && packet.payload().count() != 0) packet.release(lane);
    if (is_send) meter_.totals.bytes_sent += static_cast<std::int64_t>(packet.payload().count());
  });
}

// A failed NCCL transfer releases its stream too, and the layers then compute on whatever the buffer held. So
// the device groups must be found healthy even for a result that is already on the CPU.
void StageLinks::await(const Packet& result) {
  if (streams_.cuda() != nullptr) {
    // The home stream may hold later micro-batches.
    if (result.payload().count() != 0) result.acquire(streams_.lane(true));
    synchronize(streams_.lane(true));
  }
  throw_if_failed();
}

void StageLinks::throw_if_failed() const {
  group_.throw_if_failed();
  if (odd_links_) odd_links_->throw_if_failed();
}

void StageLinks::send_result(Packet& result) {
  await(result);
  move({0, Arrivals::Channel::results, group_.cpu_group()}, &result, nullptr, {});
}

StageLinks::Posted StageLinks::post_result(Packet& result, std::int64_t unread) {
  // A send that is sure to fit in the pipe cannot wait either, and unlike isend it allocates nothing.
  const bool is_small =
      result.rest_of_manifest().count() == 0 && result.payload().count() <= small_result_bytes;
  small_results_ = is_small ? small_results_ + 1 : 0;
  if (unread <= std::min(small_results_, most_small_results) && group_.eager_bytes() >= small_results_room) {
    send_result(result);
    return {};
  }
  await(result);
  arrivals_.arrive(Arrivals::Channel::results);
  Posted posted;
  const std::array pieces = {result.envelope(), result.rest_of_manifest(), result.payload()};
  meter_.measure(
      StageMeter::Track::host, &meter_.totals.transfer, [&] { return describe(result, true, 0); },
      [&] {
        for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
          if (pieces[piece].count() != 0) posted[piece] = group_.isend(pieces[piece], 0, result_tag);
        }
      });
  meter_.totals.bytes_sent += static_cast<std::int64_t>(result.payload().count());
  return posted;
}

void StageLinks::receive_result(Packet& result) {
  move({group_.size() - 1, Arrivals::Channel::results, group_.cpu_group()}, nullptr, &result, {});
}

void StageLinks::synchronize(Stream stream) {
  if (streams_.cuda() == nullptr) return;
  group_.device_group().synchronize(stream);
  if (odd_links_) odd_links_->device_group().synchronize();
}

std::vector<GroupCoordinator> StageLinks::groups() const {
  if (odd_links_) return {group_, *odd_links_};
  return {group_};
}

StageMeter::Span StageLinks::describe(const Packet& packet, bool is_send, int peer) const {
  const PacketLabel& label = packet.label();
  return {fmt::format("{} {}", is_send ? "send" : "recv", name_in(packet_kind_names, label.kind)),
          "transfer",
          {{"stage", group_.rank()},
           {"step", label.step},
           {"micro_batch", label.micro_batch},
           {"peer", peer},
           {"bytes", static_cast<std::int64_t>(packet.payload().count())}}};
}

}  // namespace collectives::detail
