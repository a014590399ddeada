// Turns how the ranks ended, and what they reported, into the test's outcome.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/launch.h"
#include "testing/report.h"

namespace collectives::detail {

/// A rank that skips exits with this status, so that ranks which wait for it are ended.
inline constexpr int skip_status = 77;

struct TestFailure {
  /// Empty when it has no place in the source.
  std::string file{};
  int line = -1;
  std::string text{};
};

struct TestVerdict {
  /// The first cause comes first. Each rank's output follows its first failure.
  std::vector<TestFailure> failures;
  /// Set only when there is no failure.
  std::optional<std::string> skip;
  /// The output of ranks that have no failure, with the rank before each line.
  std::string other_output;
};

TestVerdict judge_ranks(const JobSpec& spec, const JobResult& job, const std::vector<RankReport>& reports);

}  // namespace collectives::detail
