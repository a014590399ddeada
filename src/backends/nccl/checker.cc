#include "backends/nccl/checker.h"

#include <numeric>

#include "backends/cpu/agreement.h"
#include "core/hash.h"
#include "core/wire.h"

namespace collectives::detail {
namespace {

constexpr std::uint64_t signatures_topic = hash_text("nccl signatures");

}  // namespace

Checker::Checker(Team& team)
    : team_(team),
      others_(static_cast<std::size_t>(team.size())),
      peers_(static_cast<std::size_t>(team.size())) {
  std::iota(others_.begin(), others_.end(), 0);
  std::erase(others_, team.rank());
}

void Checker::add(CheckedCall& call) {
  if (is_collective(call.call.kind)) {
    collectives_.push_back(&call);
    for (const int other : others_) peers_[other].outbox.push_back(call.call);
  }
  for (const Signature& transfer : call.transfers) {
    Peer& peer = peers_[transfer.detail];
    peer.outbox.push_back(transfer);
    (transfer.kind == OpKind::send ? peer.to : peer.from).mine.emplace_back(&call, transfer);
  }
}

void Checker::step() {
  for (const int other : others_) {
    std::vector<Signature>& outbox = peers_[other].outbox;
    if (!outbox.empty()) team_.send(other, signatures_topic, encode(outbox));
    outbox.clear();
  }
  while (const auto mail = team_.try_receive(others_, signatures_topic, {})) {
    Peer& peer = peers_[mail->first];
    for (const Signature& call : WireReader(mail->second.body).get<std::vector<Signature>>()) {
      if (is_collective(call.kind)) {
        peer.collectives.push_back(call);
      } else {
        (call.kind == OpKind::send ? peer.from : peer.to).theirs.push_back(call);
      }
    }
  }
  compare_collectives();
  for (const int other : others_) {
    compare_transfers(other, peers_[other].to);
    compare_transfers(other, peers_[other].from);
  }
}

void Checker::compare_collectives() {
  const auto has_called = [this](int other) { return !peers_[other].collectives.empty(); };

  while (!dispute_ && !collectives_.empty() && std::ranges::all_of(others_, has_called)) {
    CheckedCall& mine = *collectives_.front();
    Records records(team_.size());
    records.calls[team_.rank()] = &mine.call;
    for (const int other : others_) records.calls[other] = &peers_[other].collectives.front();
    if (!is_agreed(merge(records))) {
      dispute_ = {mine.call, mine.in_counts, mine.out_counts};
      return;
    }
    for (const int other : others_) peers_[other].collectives.pop_front();
    collectives_.pop_front();
    --mine.unchecked;
  }
}

void Checker::compare_transfers(int peer, Route& route) {
  for (; !route.mine.empty() && !route.theirs.empty(); route.mine.pop_front(), route.theirs.pop_front()) {
    const auto& [call, mine] = route.mine.front();
    const Signature& theirs = route.theirs.front();
    if (mine.type != theirs.type || mine.count != theirs.count) {
      // The receiver reports it, and the send stays unchecked until it has.
      if (mine.kind == OpKind::recv) team_.fail(transfer_mismatch(team_, peer, theirs, mine));
      return;
    }
    --call->unchecked;
  }
}

std::vector<int> Checker::awaited_by(const CheckedCall& call) const {
  const auto holds = [&](const Route& route) {
    return !route.mine.empty() && route.mine.front().first == &call;
  };
  std::vector<int> awaited;
  if (call.unchecked == 0) return awaited;
  for (const int other : others_) {
    const Peer& peer = peers_[other];
    if (is_collective(call.call.kind) ? peer.collectives.empty() : holds(peer.to) || holds(peer.from)) {
      awaited.push_back(other);
    }
  }
  return awaited;
}

void Checker::settle(const Dispute& dispute, Watch& watch) {
  Team& team = watch.team();
  const auto all_gather_by_mail = [&](Bytes mine, std::span<const MutableBytes> into) {
    constexpr std::uint64_t topic = hash_text("nccl dispute");
    const std::string body(reinterpret_cast<const char*>(mine.data()), mine.size());
    for (int to = 0; to < team.size(); ++to) team.send(to, topic, body);
    for (int from = 0; from < team.size(); ++from) {
      const std::string theirs = from == team.rank() ? body : team.receive(from, topic, watch).body;
      copy_bytes(into[from].data(), slice(std::as_bytes(std::span(theirs)), 0, into[from].size()));
    }
  };
  fail_on_disagreement(
      all_gather_by_mail,
      {.kind = dispute.call.kind, .in_counts = dispute.in_counts, .out_counts = dispute.out_counts}, watch);
}

}  // namespace collectives::detail
