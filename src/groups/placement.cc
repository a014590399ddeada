#include "groups/placement.h"

#include <fmt/core.h>

#include <numeric>

#include "base/hash.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

constexpr std::uint64_t placement_topic = hash_text("placement");
/// Every collective needs this rank, so it alone is told of them.
constexpr int judge = 0;
constexpr int ticks_until_old = 3;

constexpr std::string_view placement_dispute = "disagree on where their buffers live";
constexpr std::string_view placement_advice =
    "A coordinator sends CPU buffers and CUDA buffers to different groups. Call cpu_group() or "
    "device_group() to use one for both.";

std::string describe_placed(const Placement::Call& call) {
  return fmt::format("{} {}", describe(call.signature),
                     call.on_device != 0 ? "on CUDA buffers" : "in the CPU group");
}

}  // namespace

Placement::Placement(Team& cpu, Team& device)
    : cpu_(cpu), device_(device), members_(static_cast<std::size_t>(cpu.size())) {
  std::iota(members_.begin(), members_.end(), 0);
}

std::shared_ptr<void> Placement::start_checks() {
  return cpu_.plane()->every_tick([this] { tick(); });
}

void Placement::note_collective(const Signature& collective, bool on_device, std::uint64_t others) {
  Call call{collective, on_device ? 1U : 0U, {others, others}};
  call.earlier[call.on_device] = collective.sequence - 1;
  const std::lock_guard lock(mutex_);
  collective_ = {call};
}

Placement::Call Placement::count_transfer(const Signature& transfer, bool on_device) {
  const std::lock_guard lock(mutex_);
  Peer& peer = peers_[transfer.detail];
  Counts& counts = transfer.kind == OpKind::send ? peer.sends : peer.receives;
  const Call call{transfer, on_device ? 1U : 0U, counts};
  ++counts[call.on_device];
  // What the peer has been told of the receives is out of date.
  if (transfer.kind == OpKind::recv && peer.receive) peer.receive->ticks = 0;
  return call;
}

void Placement::forget_transfer(const Signature& transfer, bool on_device) {
  stop_waiting(transfer);
  const std::lock_guard lock(mutex_);
  Peer& peer = peers_[transfer.detail];
  --(transfer.kind == OpKind::send ? peer.sends : peer.receives)[on_device ? 1 : 0];
}

void Placement::stop_waiting(const Signature& transfer) {
  const std::lock_guard lock(mutex_);
  Peer& peer = peers_[transfer.detail];
  transfer.kind == OpKind::send ? peer.send.reset() : peer.receive.reset();
}

void Placement::note_waiting(const Call& transfer) {
  const std::lock_guard lock(mutex_);
  Peer& peer = peers_[transfer.signature.detail];
  if (transfer.signature.kind == OpKind::send) {
    peer.send = transfer;
  } else {
    peer.receive = {transfer};
  }
}

void Placement::tick() {
  if (cpu_.failed() || device_.failed()) return;
  std::unique_lock lock(mutex_);
  while (const auto mail = device_.mailbox().try_receive(members_, placement_topic, {})) {
    const auto call = WireReader(mail->second.body).get<Call>();
    Peer& peer = peers_[mail->first];
    (is_collective(call.signature.kind) ? peer.their_collective : peer.their_receive) = call;
  }
  const auto grows_old = [](std::optional<Aging>& aging) {
    return aging && aging->ticks < ticks_until_old && ++aging->ticks == ticks_until_old;
  };
  if (collective_ && collective_->call.signature.sequence <=
                         (collective_->call.on_device != 0 ? device_ : cpu_).status().completed()) {
    collective_.reset();
  }
  if (grows_old(collective_)) device_.multicast({&judge, 1}, placement_topic, encode(collective_->call));
  std::optional<Failure> failure = compare_collectives();
  for (auto& [rank, peer] : peers_) {
    if (grows_old(peer.receive)) {
      // The receives that have been posted since count too.
      Call told = peer.receive->call;
      told.earlier[1 - told.on_device] = peer.receives[1 - told.on_device];
      device_.send(rank, placement_topic, encode(told));
    }
    if (!failure) failure = compare_transfers(rank, peer);
  }
  lock.unlock();
  if (!failure) return;
  cpu_.fail(*failure);
  device_.fail(*failure);
}

// Ranks that have made the same calls so far, and then each go to another group, can never get out again. So
// it does not matter how long ago they said so.
std::optional<Failure> Placement::compare_collectives() {
  if (cpu_.rank() != judge || !collective_ || std::ssize(peers_) < cpu_.size() - 1) return std::nullopt;
  const Call& mine = collective_->call;
  Opinions opinions = cpu_.opinions();
  opinions.add(judge, describe_placed(mine));
  bool differ = false;
  for (const int rank : std::span(members_).subspan(1)) {
    const std::optional<Call>& theirs = peers_[rank].their_collective;
    if (!theirs || theirs->earlier != mine.earlier) return std::nullopt;
    differ |= theirs->on_device != mine.on_device;
    opinions.add(rank, describe_placed(*theirs));
  }
  if (!differ) return std::nullopt;
  return opinions.violation(fmt::format("the ranks {}", placement_dispute), placement_advice);
}

// A send and a receive of one type and count, each waited for, and each without its other end in its own
// group.
std::optional<Failure> Placement::compare_transfers(int rank, const Peer& peer) const {
  if (!peer.send || !peer.their_receive) return std::nullopt;
  const Call& send = *peer.send;
  const Call& receive = *peer.their_receive;
  if (send.on_device == receive.on_device || send.signature.type != receive.signature.type ||
      send.signature.count != receive.signature.count ||
      receive.earlier[send.on_device] > send.earlier[send.on_device] ||
      peer.sends[receive.on_device] > receive.earlier[receive.on_device]) {
    return std::nullopt;
  }
  // Until this rank is stuck too, it may yet make the send that the other waits for.
  const auto is_stuck = [&](Team* team) {
    return team->status().has_waited_for(cpu_.plane_ranks()[rank],
                                         ticks_until_old * ControlPlane::tick_period);
  };
  if (!is_stuck(&cpu_) && !is_stuck(&device_)) return std::nullopt;
  Opinions opinions = cpu_.opinions();
  opinions.add(cpu_.rank(), describe_placed(send));
  opinions.add(rank, describe_placed(receive));
  return opinions.violation(fmt::format("a send and its receive {}", placement_dispute), placement_advice);
}

}  // namespace collectives::detail
