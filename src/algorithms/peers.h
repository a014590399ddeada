#pragma once

#include <span>
#include <vector>

#include "algorithms/exchange.h"
#include "algorithms/rank_tree.h"

namespace collectives::detail {

/// The ranks that run an algorithm together, numbered from 0, as one of them sees them.
class Peers {
 public:
  /// `addresses` gives each rank's number on the exchange, and must outlive this.
  Peers(Exchange& exchange, std::span<const int> addresses, int rank)
      : exchange_(exchange), addresses_(addresses), rank_(rank), levels_(tree_levels(rank, size())) {
    for (; clique_levels_ < levels_.size() && levels_[clique_levels_].range.is_clique(); ++clique_levels_) {
      clique_ = levels_[clique_levels_].range;
    }
  }

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return static_cast<int>(addresses_.size()); }
  int address_of(int rank) const noexcept { return addresses_[rank]; }
  RankRange all() const noexcept { return {0, size()}; }
  /// The rank `steps` further round the ring. At most one lap back.
  int around(int steps) const noexcept { return (rank_ + size() + steps) % size(); }

  /// The largest clique that holds this rank.
  RankRange clique() const noexcept { return clique_; }
  /// From the bottom of the tree up.
  std::span<const TreeLevel> levels() const noexcept { return levels_; }
  std::span<const TreeLevel> levels_above_clique() const noexcept { return levels().subspan(clique_levels_); }

  /// Visits the other ranks of `range`, starting with the next, so that all do not turn to the same one
  /// first.
  template <class Visit>
  void for_each_other(RankRange range, Visit visit) const {
    for (int step = 1; step < range.size; ++step)
      visit(range.first + (rank_ - range.first + step) % range.size);
  }

  /// As on Exchange. Nothing goes to or comes from no_rank.
  void send(int peer, Bytes bytes) const {
    if (peer != no_rank && !bytes.empty()) exchange_.send(addresses_[peer], bytes);
  }
  void receive(int peer, MutableBytes bytes) const {
    if (peer != no_rank && !bytes.empty()) exchange_.receive(addresses_[peer], bytes);
  }
  void await_receives() const { exchange_.await_receives(); }
  void await_all() const { exchange_.await_all(); }

 private:
  Exchange& exchange_;
  std::span<const int> addresses_;
  int rank_;
  std::vector<TreeLevel> levels_;
  RankRange clique_{rank_, 1};
  std::size_t clique_levels_ = 0;
};

}  // namespace collectives::detail
