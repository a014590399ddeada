#include "unit/algorithms/memory_network.h"

#include <gtest/gtest.h>

#include <boost/context/fiber.hpp>
#include <deque>
#include <numeric>

namespace collectives::test {
namespace {

class CountingExchange : public detail::Exchange {
 public:
  void send(int peer, detail::Bytes bytes) override {
    counts.sent[peer] += bytes.size();
    is_in_round = true;
  }
  void receive(int peer, detail::MutableBytes bytes) override {
    counts.received[peer] += bytes.size();
    is_in_round = true;
  }
  void await_receives() override {}
  void await_all() override { counts.rounds += std::exchange(is_in_round, false) ? 1 : 0; }

  RankCounts counts;
  bool is_in_round = false;
};

class FiberExchange;

struct FiberNetwork {
  std::deque<FiberExchange> ranks;
  std::deque<FiberExchange*> runnable;
  bool is_deadlocked = false;
};

class FiberExchange final : public CountingExchange {
 public:
  FiberExchange(FiberNetwork& network, int rank) : network_(network), rank_(rank) {}

  void send(int peer, detail::Bytes bytes) override {
    CountingExchange::send(peer, bytes);
    sends_.emplace(peer, bytes);
  }
  void receive(int peer, detail::MutableBytes bytes) override {
    CountingExchange::receive(peer, bytes);
    receives_.emplace(peer, bytes);
  }
  void await_receives() override { wait(false); }
  void await_all() override {
    wait(true);
    CountingExchange::await_all();
  }

  void start(std::span<const int> addresses, const RankBody& body) {
    fiber_ = boost::context::fiber(std::allocator_arg, boost::context::fixedsize_stack(64 * detail::kib),
                                   [this, addresses, &body](boost::context::fiber&& scheduler) {
                                     scheduler_ = std::move(scheduler);
                                     body(detail::Peers(*this, addresses, rank_));
                                     return std::move(scheduler_);
                                   });
  }
  /// Runs this rank until it waits or ends.
  void resume() {
    if (fiber_) fiber_ = std::move(fiber_).resume();
  }
  bool has_ended() const { return !fiber_; }

 private:
  void wait(bool for_sends) {
    is_waiting_ = true;
    std::vector<int> peers;
    for (const auto& [peer, bytes] : sends_) peers.push_back(peer);
    for (const auto& [peer, bytes] : receives_) peers.push_back(peer);
    for (const int peer : peers) {
      FiberExchange& other = network_.ranks[peer];
      if (!other.is_waiting_) continue;
      const bool gave = move_to(other);
      if (other.move_to(*this) || gave) network_.runnable.push_back(&other);
    }
    while (!network_.is_deadlocked && (!receives_.empty() || (for_sends && !sends_.empty()))) {
      scheduler_ = std::move(scheduler_).resume();
    }
    is_waiting_ = false;
    if (!network_.is_deadlocked) return;
    sends_.clear();
    receives_.clear();
  }

  bool move_to(FiberExchange& other) {
    for (bool moved = false;; moved = true) {
      const auto from = sends_.lower_bound(other.rank_);
      const auto to = other.receives_.lower_bound(rank_);
      if (!sends_.contains(other.rank_) || !other.receives_.contains(rank_)) return moved;
      const std::size_t length = std::min(from->second.size(), to->second.size());
      detail::copy_bytes(to->second.data(), from->second.first(length));
      from->second = from->second.subspan(length);
      to->second = to->second.subspan(length);
      if (from->second.empty()) sends_.erase(from);
      if (to->second.empty()) other.receives_.erase(to);
    }
  }

  FiberNetwork& network_;
  int rank_;
  bool is_waiting_ = false;
  // A multimap keeps each peer's entries in the order that they were added.
  std::multimap<int, detail::Bytes> sends_;
  std::multimap<int, detail::MutableBytes> receives_;
  boost::context::fiber fiber_;
  boost::context::fiber scheduler_;
};

std::vector<int> first_numbers(int count) {
  std::vector<int> numbers(static_cast<std::size_t>(count));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

std::vector<RankCounts> run_in_memory(int ranks, const RankBody& body) {
  const std::vector addresses = first_numbers(ranks);
  FiberNetwork network;
  for (const int rank : addresses) {
    network.ranks.emplace_back(network, rank).start(addresses, body);
    network.runnable.push_back(&network.ranks.back());
  }
  for (; !network.runnable.empty(); network.runnable.pop_front()) network.runnable.front()->resume();

  network.is_deadlocked = !std::ranges::all_of(network.ranks, &FiberExchange::has_ended);
  EXPECT_FALSE(network.is_deadlocked);
  std::vector<RankCounts> counts;
  for (FiberExchange& rank : network.ranks) {
    rank.resume();
    EXPECT_FALSE(rank.is_in_round) << "rank " << counts.size() << " did not finish its last round";
    counts.push_back(std::move(rank.counts));
  }
  return counts;
}

std::vector<RankCounts> run_without_data(int ranks, const RankBody& body) {
  const std::vector addresses = first_numbers(ranks);
  std::vector<RankCounts> counts;
  for (const int rank : addresses) {
    CountingExchange exchange;
    body(detail::Peers(exchange, addresses, rank));
    EXPECT_FALSE(exchange.is_in_round) << "rank " << rank << " did not finish its last round";
    counts.push_back(std::move(exchange.counts));
  }
  std::vector<std::map<int, std::size_t>> arriving(counts.size());
  for (const int rank : addresses) {
    for (const auto& [peer, bytes] : counts[rank].sent) arriving[peer][rank] = bytes;
  }
  EXPECT_TRUE(std::ranges::equal(arriving, counts, {}, {}, &RankCounts::received));
  return counts;
}

}  // namespace collectives::test
