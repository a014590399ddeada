// How a message is shared out at each level of the tree, and how the shares move between levels.
#pragma once

#include <array>

#include "algorithms/peers.h"

namespace collectives::detail::algorithms {

/// Elements of a message.
struct Interval {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const noexcept { return end - begin; }
  Interval overlap(const Interval& other) const noexcept {
    const std::size_t start = std::max(begin, other.begin);
    return {start, std::max(start, std::min(end, other.end))};
  }
};

/// Memory that holds a message's elements, from `first` on.
template <class Byte>
struct Elements {
  Byte* data;
  std::size_t element_size;
  std::size_t first = 0;

  std::span<Byte> operator[](const Interval& interval) const noexcept {
    if (interval.size() == 0) return {};
    return {data + (interval.begin - first) * element_size, interval.size() * element_size};
  }
};

/// Cuts a message into a share for each place in a line of ranks. A cut depends only on the fraction
/// place / places, and grows with it, which keeps a rank's shares inside one another.
class Shares {
 public:
  /// Equal shares, cut on cache lines.
  Shares(std::size_t count, std::size_t element_size)
      : count_(count), grain_(cache_line / element_size), grains_((count + grain_ - 1) / grain_) {}
  /// Shares of whole blocks. `bounds` has the start of each block, and the end of the last.
  explicit Shares(std::span<const std::size_t> bounds)
      : count_(bounds.back()), grains_(bounds.size() - 1), bounds_(bounds) {}

  Interval at(int place, int places) const noexcept { return {cut(place, places), cut(place + 1, places)}; }
  Interval of(int rank, RankRange range) const noexcept { return at(range.place_of(rank), range.size); }

  /// What a level moves between a rank and one neighbour.
  struct Trade {
    int peer = no_rank;
    /// The part of this rank's share of its half that is in the neighbour's share of the whole range.
    Interval theirs{};
    /// The part of the neighbour's share of its half that is in this rank's share of the whole range.
    Interval ours{};
  };

  std::array<Trade, 2> trades(const TreeLevel& level) const noexcept {
    const auto with = [&](int peer, int place) -> Trade {
      if (peer == no_rank) return {};
      return {peer, at(level.place / 2, level.own.size).overlap(at(place, level.range.size)),
              at(place / 2, level.other.size).overlap(at(level.place, level.range.size))};
    };
    return {with(level.before, level.place - 1), with(level.after, level.place + 1)};
  }

 private:
  std::size_t cut(int place, int places) const noexcept {
    const std::size_t grains = grains_ * static_cast<std::size_t>(place) / static_cast<std::size_t>(places);
    return bounds_.empty() ? std::min(grains * grain_, count_) : bounds_[grains];
  }

  std::size_t count_;
  std::size_t grain_ = 1;
  std::size_t grains_;
  std::span<const std::size_t> bounds_;
};

}  // namespace collectives::detail::algorithms
