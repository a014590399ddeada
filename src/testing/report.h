// What ranks tell the test that started them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"

namespace collectives::detail {

struct RankReport {
  enum class Kind : std::uint8_t {
    entered,      ///< The body has begun.
    left,         ///< The body has returned or thrown.
    test_over,    ///< GoogleTest has finished the test.
    failure,      ///< An assertion, or an uncaught exception.
    consequence,  ///< An uncaught Error that blames another rank.
    skip,
  };
  Kind kind = Kind::entered;
  int rank = 0;
  /// Empty if unknown.
  std::string file{};
  int line = -1;
  std::string text{};
  TimePoint time = Clock::now();
};

/// An empty file in memory that new processes inherit. All ranks append to it, so it holds their reports in
/// order and keeps them when a rank crashes.
Fd make_report_file();
void append_report(int fd, const RankReport& report);
std::vector<RankReport> read_reports(int fd);

}  // namespace collectives::detail
