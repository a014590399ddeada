#include <bit>

#include "devices/buckets.h"
#include "devices/devices.h"
#include "devices/levels.h"
#include "devices/workers.h"

namespace blob {
namespace {

template <class T>
Butterfly<T> butterfly_at(std::span<T> values, const Level& level, std::size_t pair) {
  return {values.data(), level, pair, pair >> std::countr_zero(level.half)};
}

class CpuTransforms final : public TransformDevice {
 public:
  explicit CpuTransforms(Workers& workers) : workers_(workers) {}

  void transform(std::span<Fr> symbols, const Transform& transform) override {
    const auto twiddles = twiddles_for(transform, symbols.size());
    const std::vector<Level> levels = levels_of(transform);
    // The levels whose blocks fit in a task share one pass over the memory.
    const auto is_wide = [](const Level& level) { return level.half > task_pairs; };
    for (auto begin = levels.begin(), end = begin; begin != levels.end(); begin = end) {
      end = is_wide(*begin) ? begin + 1 : std::find_if(begin, levels.end(), is_wide);
      workers_.for_each(symbols.size() / 2, task_pairs, [&](std::size_t first, std::size_t last) {
        for (const Level& level : std::span(begin, end))
          run_pairs(symbols, twiddles->data(), level, first, last);
      });
    }
  }

 private:
  /// They take 256 KiB of the L2 cache.
  static constexpr std::size_t task_pairs = 4096;

  /// Takes the products of a batch of butterflies together, while they are in the L1 cache.
  static void run_pairs(std::span<Fr> symbols, const Fr* twiddles, Level level, std::size_t first,
                        std::size_t last) {
    constexpr std::size_t batch = 64;
    Fr products[batch]{};
    Fr factors[batch]{};
    for (; first < last; first += batch) {
      const std::size_t count = std::min(batch, last - first);
      for (std::size_t at = 0; at < count; ++at) {
        const Butterfly butterfly = butterfly_at(symbols, level, first + at);
        products[at] = butterfly.operand();
        factors[at] = twiddles[butterfly.twiddle()];
      }
      multiply_all(std::span(products, count), factors);
      for (std::size_t at = 0; at < count; ++at) {
        if (level.half > task_pairs && first + batch < last) {
          const Fr* const next = &symbols[first + batch + at + (first & ~(level.half - 1))];
          __builtin_prefetch(next);
          __builtin_prefetch(next + level.half);
        }
        butterfly_at(symbols, level, first + at).finish(products[at]);
      }
    }
  }

  Workers& workers_;
};

class CpuProofs final : public ProofDevice {
 public:
  CpuProofs(Workers& workers, Progress& progress) : workers_(workers), progress_(progress) {}

  void transform(std::span<G1> points, const Transform& transform) override {
    const auto twiddles = twiddles_for(transform, points.size());
    const std::vector<Level> levels = levels_of(transform);
    progress_.expect(levels.size() * (points.size() / 2));
    for (const Level& level : levels) {
      workers_.for_each(points.size() / 2, 8, [&](std::size_t first, std::size_t last) {
        for (std::size_t pair = first; pair < last; ++pair)
          butterfly_at(points, level, pair).run(twiddles->data());
        progress_.advance(last - first);
      });
    }
  }
  std::vector<G1> msm(std::span<const G1Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    return sums_of(points, scalars, terms);
  }
  std::vector<G2> msm(std::span<const G2Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    return sums_of(points, scalars, terms);
  }

 private:
  template <class F>
  std::vector<Jacobian<F>> sums_of(std::span<const Affine<F>> points, std::span<const Fr> scalars,
                                   std::size_t terms) {
    progress_.expect(points.size());
    std::vector<Uint256> values(scalars.size());
    workers_.for_each(values.size(), 8192, [&](std::size_t first, std::size_t last) {
      for (std::size_t at = first; at < last; ++at) values[at] = scalars[at].value();
    });

    // A task takes enough windows to share its inversions among thousands of points.
    const Windows windows(terms);
    const auto task_windows = static_cast<unsigned>(std::min<std::size_t>(8192 / terms + 1, windows.count()));
    const std::size_t tasks_each = (windows.count() + task_windows - 1) / task_windows;
    std::vector<Jacobian<F>> parts(points.size() / terms * tasks_each);
    workers_.for_each(parts.size(), 1, [&](std::size_t task, std::size_t /*last*/) {
      const std::size_t start = task / tasks_each * terms;
      const auto first = static_cast<unsigned>(task % tasks_each * task_windows);
      const unsigned count = std::min(task_windows, windows.count() - first);
      const Buckets<F> buckets(points.subspan(start, terms), std::span(values).subspan(start, terms), windows,
                               first, count);
      for (unsigned window = count; window-- > 0;)
        parts[task] = shifted_left(parts[task], windows.width) + buckets.sum(window);
      progress_.advance(terms * (first + count) / windows.count() - terms * first / windows.count());
    });

    std::vector<Jacobian<F>> sums(points.size() / terms);
    for (std::size_t task = parts.size(); task-- > 0;) {
      Jacobian<F>& sum = sums[task / tasks_each];
      sum = shifted_left(sum, task_windows * windows.width) + parts[task];
    }
    return sums;
  }

  Workers& workers_;
  Progress& progress_;
};

}  // namespace

Devices open_cpu(Workers& workers, Progress& progress) {
  return {std::make_shared<CpuTransforms>(workers), std::make_shared<CpuProofs>(workers, progress)};
}

}  // namespace blob
