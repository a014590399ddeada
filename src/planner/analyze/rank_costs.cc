#include "planner/analyze/rank_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace collectives::detail {

double median_of(std::vector<double>& values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

double mean_in_ms(const std::vector<double>& times) {
  return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size()) / 1e6;
}

double RankCosts::average(std::vector<double> times) {
  constexpr std::size_t fewest_to_judge = 4;
  // Five standard deviations, were the times normal.
  constexpr double deviations = 5 * 1.4826;
  const double median = median_of(times);
  if (times.size() >= fewest_to_judge && median > 0) {
    std::vector<double> distances(times.size());
    std::ranges::transform(times, distances.begin(), [&](double time) { return std::abs(time - median); });
    const double limit = std::max(2 * median, median + deviations * median_of(distances));
    for (const double time : times) outlier_time += time > limit ? time : 0;
    outliers += static_cast<std::int64_t>(std::erase_if(times, [&](double time) { return time > limit; }));
  }
  samples += std::ssize(times);
  sample_time += std::accumulate(times.begin(), times.end(), 0.0);
  return mean_in_ms(times);
}

double RankCosts::stalled_share() const {
  if (outliers < 2 || 50 * outliers < samples) return 0;
  const double share = outlier_time / (outlier_time + sample_time);
  return share >= 0.1 ? share : 0;
}

}  // namespace collectives::detail
