// Pippenger's method, for a CPU. Each window of the scalars' bits sorts the points into a bucket for each
// digit. The buckets are summed in affine coordinates, many pairs to one inversion, which takes 6 products
// for each sum in place of 11.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <numeric>

#include "bn254/batch.h"

namespace blob {

struct Windows {
  /// The width that takes the fewest products for a sum of `terms`.
  explicit Windows(std::size_t terms) {
    const auto cost = [terms](unsigned bits) { return (254 / bits + 1) * (6 * terms + (21U << (bits - 1))); };
    while (width < 16 && std::min(cost(width + 1), cost(width + 2)) < cost(width)) ++width;
  }

  unsigned count() const { return 254 / width + 1; }
  std::size_t buckets() const { return std::size_t{1} << (width - 1); }

  unsigned width = 2;
};

/// Some windows of one sum.
template <class F>
class Buckets {
 public:
  Buckets(std::span<const Affine<F>> points, std::span<const Uint256> scalars, Windows windows,
          unsigned first_window, unsigned window_count)
      : windows_(windows), starts_(window_count * windows.buckets() + 2) {
    const auto for_each_digit = [&](const auto& visit) {
      for (unsigned window = 0; window < window_count; ++window) {
        for (std::size_t term = 0; term < points.size(); ++term) {
          const int digit = scalars[term].signed_digit(first_window + window, windows.width);
          if (digit != 0) visit(window * windows.buckets() + std::abs(digit), term, digit < 0);
        }
      }
    };
    for_each_digit([&](std::size_t next_bucket, std::size_t, bool) { ++starts_[next_bucket + 1]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<std::uint32_t> order(starts_.back());
    for_each_digit([&](std::size_t next_bucket, std::size_t term, bool is_negative) {
      order[starts_[next_bucket]++] = static_cast<std::uint32_t>(2 * term + is_negative);
    });
    gather(points, order);
    starts_.pop_back();
    for (std::size_t distance = 1; add_pairs(distance); distance *= 2) {
    }
  }

  /// Of the window's digits times their points.
  Jacobian<F> sum(unsigned window) const {
    Jacobian<F> from_here_up{};
    Jacobian<F> total{};
    for (std::size_t bucket = (window + 1) * windows_.buckets(); bucket-- > window * windows_.buckets();) {
      if (starts_[bucket] < starts_[bucket + 1]) from_here_up = from_here_up + sorted_[starts_[bucket]];
      total = total + from_here_up;
    }
    return total;
  }

 private:
  /// An inversion then adds 0.2 products to each sum, and the points stay in the L2 cache.
  static constexpr std::size_t most_pairs = 2048;

  /// `order` has twice each point's index, plus one for its negative.
  void gather(std::span<const Affine<F>> points, const std::vector<std::uint32_t>& order) {
    sorted_ = std::make_unique_for_overwrite<Affine<F>[]>(order.size());
    for (std::size_t at = 0; at < order.size(); ++at) {
      const Affine<F>& later = points[order[std::min(at + 16, order.size() - 1)] / 2];
      __builtin_prefetch(&later);
      __builtin_prefetch(&later + 1);
      const Affine<F>& point = points[order[at] / 2];
      sorted_[at] = point;
      if (order[at] % 2 != 0) sorted_[at].y = -point.y;
    }
  }

  /// In each bucket, adds to the points at multiples of 2 x `distance` those that lie `distance` further.
  bool add_pairs(std::size_t distance) {
    bool found = false;
    for (std::size_t bucket = 0; bucket + 1 < starts_.size(); ++bucket) {
      for (std::size_t at = starts_[bucket]; at + distance < starts_[bucket + 1]; at += 2 * distance) {
        found = true;
        queue(sorted_[at], sorted_[at + distance]);
        if (queued_.size() == most_pairs) add_queued(distance);
      }
    }
    if (!queued_.empty()) add_queued(distance);
    return found;
  }

  void queue(Affine<F>& a, const Affine<F>& b) {
    if (b.is_infinity()) return;
    if (a.is_infinity()) {
      a = b;
    } else if (a.x == b.x && a.y != b.y) {
      a = {};
    } else {
      F& rise = rises_[queued_.size()];
      F& run = runs_[queued_.size()];
      queued_.push_back(&a);
      rise = b.y - a.y;
      run = b.x - a.x;
      if (!run.is_zero()) return;
      rise = a.x * (a.x.doubled() + a.x);
      run = a.y.doubled();
    }
  }

  void add_queued(std::size_t distance) {
    const std::span slopes(rises_.get(), queued_.size());
    const std::span terms(runs_.get(), queued_.size());
    invert_all(terms);
    multiply_all(slopes, terms.data());
    std::ranges::copy(slopes, terms.begin());
    multiply_all(terms, terms.data());
    for (std::size_t at = 0; at < queued_.size(); ++at) {
      Affine<F>* const a = queued_[at];
      const F x = terms[at] - a->x - a[distance].x;
      terms[at] = a->x - x;
      a->x = x;
    }
    multiply_all(terms, slopes.data());
    for (std::size_t at = 0; at < queued_.size(); ++at) queued_[at]->y = terms[at] - queued_[at]->y;
    queued_.clear();
  }

  Windows windows_;
  /// Of each bucket in sorted_, and then the end. A bucket's first point becomes its sum.
  std::vector<std::uint32_t> starts_;
  std::unique_ptr<Affine<F>[]> sorted_;
  std::vector<Affine<F>*> queued_;
  /// Of the lines through those and their partners.
  std::unique_ptr<F[]> rises_ = std::make_unique_for_overwrite<F[]>(most_pairs);
  std::unique_ptr<F[]> runs_ = std::make_unique_for_overwrite<F[]>(most_pairs);
};

}  // namespace blob
