// Runs the body of a GoogleTest test in several processes. Link to collectives::testing.
#pragma once

#include <collectives/collectives.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <map>
#include <source_location>
#include <string>
#include <vector>

namespace collectives::testing {

struct RankOptions {
  /// Ranks still running after this long are killed, and the test fails.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// Variables to set for each rank. They override the launcher's.
  std::function<std::map<std::string, std::string>(int rank)> environment{};
  /// Ranks whose death or stopping is part of the test. It is no failure, though a failed assertion still
  /// is, and they are killed once the other ranks have finished.
  std::vector<int> may_die{};
};

/// Runs `body` in `ranks` new processes, in which init() joins them into one world, and waits for them.
/// A failed assertion, uncaught exception, crash, early exit or hang on any rank is a fatal failure of the
/// calling test, and GTEST_SKIP() on any rank skips it.
///
/// Each rank executes the test program again and runs this test from its start, so the fixture and the code
/// before the call run in every rank too. There, earlier calls to run_ranks() do nothing, and the test ends
/// with `body`. Ranks share no memory with the test or with each other.
void run_ranks(int ranks, const std::function<void()>& body, const RankOptions& options = {},
               std::source_location caller = std::source_location::current());

/// This process's rank, known before init(). It is -1 in the process that started the ranks.
int rank();

}  // namespace collectives::testing

/// Like TEST(suite, name), with a body that runs in `ranks` processes.
#define COLLECTIVES_TEST(suite, name, ranks)                                                         \
  static void collectives_test_##suite##_##name();                                                   \
  TEST(suite, name) { ::collectives::testing::run_ranks(ranks, collectives_test_##suite##_##name); } \
  static void collectives_test_##suite##_##name()
