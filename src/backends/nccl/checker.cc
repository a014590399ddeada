#include "backends/nccl/checker.h"

#include <numeric>

#include "backends/cpu/agreement.h"
#include "base/hash.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

constexpr std::uint64_t notes_topic = hash_text("nccl transfers");

}  // namespace

Checker::Checker(Team& team)
    : team_(team),
      others_(static_cast<std::size_t>(team.size())),
      peers_(static_cast<std::size_t>(team.size())) {
  std::iota(others_.begin(), others_.end(), 0);
  std::erase(others_, team.rank());
}

void Checker::add(CheckedCall& call) {
  for (const Signature& transfer : call.transfers) {
    Peer& peer = peers_[transfer.detail];
    Route& route = transfer.kind == OpKind::send ? peer.to : peer.from;
    peer.outbox.push_back({Note::transfer, transfer, call.captured ? 1U : 0U});
    peer.must_wake |= transfer.kind == OpKind::recv;
    route.mine.emplace_back(&call, transfer);
    ++route.own_count;
  }
}

void Checker::step() {
  while (const auto mail = team_.mailbox().try_receive(others_, notes_topic, {})) {
    for (const Note& note : WireReader(mail->second.body).get<std::vector<Note>>())
      read(peers_[mail->first], note);
  }
  const bool receipts_are_due = Clock::now() >= next_receipts_;
  if (receipts_are_due) next_receipts_ = deadline_after(ControlPlane::tick_period);
  std::map<std::string, std::vector<int>> without_links;
  for (const int other : others_) {
    compare(other, peers_[other].to);
    compare(other, peers_[other].from);
    answer(other, receipts_are_due, without_links);
  }
  for (const auto& [notes, ranks] : without_links) team_.multicast(ranks, notes_topic, notes);
}

void Checker::read(Peer& peer, const Note& note) {
  switch (note.kind) {
    case Note::transfer: {
      Route& route = note.call.kind == OpKind::send ? peer.from : peer.to;
      route.theirs.push_back(note);
      ++route.their_count;
      route.connected |= note.call.count != 0;
      return;
    }
    case Note::seen:
      peer.from.seen_count = note.count;
      return;
    case Note::receipt:
      // A flood and a link keep no order between them.
      if (note.count >= peer.heard.count && note.receives >= peer.heard.receives) peer.heard = note;
      return;
    case Note::leaving:
      peer.leaving = true;
  }
}

void Checker::compare(int peer, Route& route) {
  for (; !route.mine.empty() && !route.theirs.empty(); route.mine.pop_front(), route.theirs.pop_front()) {
    const auto& [call, mine] = route.mine.front();
    const Signature& theirs = route.theirs.front().call;
    if (mine.type != theirs.type || mine.count != theirs.count) {
      return team_.fail(mine.kind == OpKind::recv ? transfer_mismatch(team_, peer, theirs, mine)
                                                  : transfer_mismatch(team_, team_.rank(), mine, theirs));
    }
    if (call->captured != (route.theirs.front().count != 0)) {
      Opinions opinions = team_.opinions();
      opinions.add(call->captured ? team_.rank() : peer,
                   "captures " + describe(call->captured ? mine : theirs));
      opinions.add(call->captured ? peer : team_.rank(), "runs " + describe(call->captured ? theirs : mine));
      return team_.fail(opinions.violation("a send and its receive disagree on whether they are captured",
                                           "Either both ends are captured in graphs, or neither is."));
    }
    --call->unchecked;
  }
}

// Ranks that share only collectives open no link for receipts. They send them when asked, one message for
// all.
void Checker::answer(int rank, bool receipts_are_due,
                     std::map<std::string, std::vector<int>>& without_links) {
  Peer& peer = peers_[rank];
  if (!peer.to.theirs.empty() && peer.to.seen_count != peer.to.their_count) {
    peer.to.seen_count = peer.to.their_count;
    peer.outbox.push_back({.kind = Note::seen, .count = peer.to.seen_count});
  }
  peer.receipt.count = team_.status().completed();
  const auto has_link = [&] {
    return peer.to.own_count + peer.to.their_count + peer.from.own_count + peer.from.their_count != 0 ||
           team_.is_linked(rank);
  };
  if (peer.receipt != peer.told && (peer.leaving || (receipts_are_due && has_link())))
    peer.outbox.push_back(peer.told = peer.receipt);
  if (!peer.outbox.empty())
    has_link() ? team_.send(rank, notes_topic, encode(peer.outbox))
               : without_links[encode(peer.outbox)].push_back(rank);
  peer.outbox.clear();
  if (std::exchange(peer.must_wake, false) && !peer.from.mine.empty()) team_.nudge(rank);
}

// A send waits for nothing. A receive waits until it has met its send, or until the sender's watchdog has
// said that it has seen the receive. That word travels behind every earlier send, and every later one is
// compared before its launch, so two ends that differ are never both launched.
//
// NCCL would wait for the peer to make a connection. It is better done here, before this thread has the turn.
bool Checker::allows(std::span<const Signature> transfers) const {
  return std::ranges::all_of(transfers, [this](const Signature& transfer) {
    const Peer& peer = peers_[transfer.detail];
    const Route& route = transfer.kind == OpKind::send ? peer.to : peer.from;
    if (transfer.count != 0 && !route.connected) return false;
    return transfer.kind == OpKind::send || route.mine.empty() || route.seen_count == route.own_count;
  });
}

std::vector<int> Checker::awaited_by(const CheckedCall& call) const {
  const auto holds = [&](const Route& route) {
    return !route.mine.empty() && route.mine.front().first == &call;
  };
  std::vector<int> awaited;
  if (call.unchecked == 0) return awaited;
  for (const int other : others_) {
    if (holds(peers_[other].to) || holds(peers_[other].from)) awaited.push_back(other);
  }
  return awaited;
}

void Checker::advance(Stage stage, const CheckedCall& call) {
  for (const Signature& transfer : call.transfers) {
    if (transfer.kind != OpKind::recv) continue;
    auto& receives = peers_[transfer.detail].receipt.receives;
    // A lone receive depends on no other transfer, so its sender can wait for the end.
    if (call.transfers.size() > 1 || stage == finished) ++receives[stage];
    if (call.transfers.size() == 1 && stage == finished) ++receives[started];
  }
}

void Checker::ask_for_receipts() {
  next_receipts_ = {};
  const std::vector<int> asked = receivers_before(finished);
  for (const int rank : asked) peers_[rank].outbox.push_back({Note::leaving});
  step();
  for (const int rank : asked) team_.nudge(rank);
}

std::vector<int> Checker::receivers_before(Stage stage) const {
  std::vector<int> ranks;
  for (const int other : others_) {
    const Peer& peer = peers_[other];
    const bool is_behind =
        peer.heard.count < team_.status().completed() || peer.heard.receives[stage] < peer.to.own_count;
    if (is_behind && !team_.has_departed(other)) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace collectives::detail
