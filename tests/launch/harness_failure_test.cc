// The harness fails when it should, and says why.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>

#include "launch/process.h"
#include "testing/verdict.h"

namespace collectives::detail {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

/// Runs the program of faulty tests, free of the variables that steer this one.
std::string output_of(const std::vector<std::string>& variables, const std::vector<std::string>& flags,
                      int expected_status) {
  std::vector<std::string> command{"env", "-u", "GTEST_TOTAL_SHARDS", "-u", "GTEST_SHARD_INDEX"};
  command.insert(command.end(), variables.begin(), variables.end());
  command.emplace_back(FAULTY_TESTS_PROGRAM);
  command.insert(command.end(), flags.begin(), flags.end());
  Process tests(command);
  const int status = tests.wait();
  std::string output = tests.out() + tests.err();
  // Should this be printed, ctest must not take it for a skip of ours.
  for (std::size_t at = 0; (at = output.find("SKIPPED", at)) != std::string::npos;) {
    output.replace(at, 7, "skipped");
  }
  EXPECT_EQ(status, expected_status) << output;
  return output;
}

std::string failure_of(const std::string& test) { return output_of({}, {"--gtest_filter=" + test}, 1); }

TEST(HarnessFails, OnAnAssertionWithRankFileLineAndOutputAndEndsTheOthers) {
  const std::string output = failure_of("Faulty.Assertion");
  const std::string marker = "[1] the next line is ";
  ASSERT_THAT(output, HasSubstr(marker));
  const int line = std::stoi(output.substr(output.find(marker) + marker.size()));
  EXPECT_THAT(output, AllOf(HasSubstr(fmt::format("faulty_tests.cc:{}: Failure", line)),
                            HasSubstr("Rank 1 of 3 failed"), HasSubstr("my own words"),
                            Not(HasSubstr("Rank 0")), Not(HasSubstr("Rank 2"))));
}

TEST(HarnessFails, OnAnAssertionOnAnotherThread) {
  EXPECT_THAT(failure_of("Faulty.AssertionOnAnotherThread"), HasSubstr("Rank 0 of 1 failed: from a thread"));
}

TEST(HarnessFails, OnACrashWithItsUnflushedOutput) {
  EXPECT_THAT(failure_of("Faulty.Crash"), AllOf(HasSubstr("Rank 1 of 2 failed: It was killed by SIGABRT"),
                                                HasSubstr("faulty_tests.cc:"), HasSubstr("[1] last words")));
}

TEST(HarnessFails, OnAHang) {
  EXPECT_THAT(failure_of("Faulty.Hang"), HasSubstr("Rank 0 of 1 failed: It did not finish within 0.3 s"));
}

TEST(HarnessFails, OnAnException) {
  EXPECT_THAT(failure_of("Faulty.Exception"), HasSubstr("Uncaught exception: out of cheese"));
}

TEST(HarnessFails, OnAnEarlyExitWithStatusZero) {
  EXPECT_THAT(failure_of("Faulty.EarlyExit"),
              HasSubstr("Rank 1 of 2 failed: It exited with status 0 before the body had ended"));
}

TEST(HarnessFails, OnAReportAtExit) {
  EXPECT_THAT(failure_of("Faulty.ReportAtExit"),
              AllOf(HasSubstr("exited with status 23 after the body"), HasSubstr("[0] 16 bytes leaked")));
}

TEST(HarnessFails, OnAnAssertionOfARankThatMayDie) {
  EXPECT_THAT(failure_of("Faulty.AssertionOnARankThatMayDie"),
              AllOf(HasSubstr("before dying"), Not(HasSubstr("SIGKILL"))));
}

TEST(HarnessFails, InALaterCall) { EXPECT_THAT(failure_of("Faulty.SecondCall"), HasSubstr("in the second")); }

TEST(HarnessFails, WhenARankNeverReachesTheBody) {
  EXPECT_THAT(failure_of("Faulty.BodyNeverReached"), HasSubstr("before it reached the body"));
}

TEST(HarnessFails, InARanksTearDown) {
  EXPECT_THAT(failure_of("FaultyFixture.TearDown"),
              AllOf(HasSubstr("Rank 0 of 1"), HasSubstr("in TearDown")));
}

TEST(HarnessFails, WhenNested) { EXPECT_THAT(failure_of("Faulty.Nested"), HasSubstr("body of another")); }

TEST(HarnessFails, OnBadOptions) {
  EXPECT_THAT(failure_of("Faulty.BadOptions"),
              AllOf(HasSubstr("cannot start 0 ranks"), HasSubstr("may_die has 2, but the ranks are 0 to 1"),
                    HasSubstr("the timeout is -5 ms")));
}

TEST(HarnessOutcome, ASkipOnOneRankSkipsTheTestAndEndsTheOthers) {
  EXPECT_THAT(
      output_of({}, {"--gtest_filter=Sound.Skip"}, 0),
      AllOf(HasSubstr("Rank 1 skipped the test: no such device"), HasSubstr("[  skipped ] Sound.Skip")));
}

TEST(HarnessOutcome, RanksGetTheProgramsOwnFlagsButNotGoogleTests) {
  const Scratch folder;
  const std::string output = output_of(
      {"GTEST_REPEAT=2", "GTEST_TOTAL_SHARDS=2", "GTEST_SHARD_INDEX=1", "RANK=9", "WORLD_SIZE=10",
       "GTEST_OUTPUT=xml:" + folder.path() + "/"},
      {"--gtest_filter=Sound.Skip:Sound.Prints", "--gtest_shuffle", "--gtest_throw_on_failure", "world"}, 0);
  EXPECT_THAT(sorted_lines(output),
              AllOf(Contains("[0] hello, world").Times(2), Contains(StartsWith("[1]")).Times(2)));
  // One report for each repetition, and none from a rank.
  EXPECT_LE(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
}

TEST(HarnessOutcome, ADisabledTestCanBeRun) {
  EXPECT_THAT(output_of({}, {"--gtest_filter=Sound.DISABLED_*", "--gtest_also_run_disabled_tests"}, 0),
              HasSubstr("[0] enabled"));
}

/// Rank 0 throws because it lost rank 1, and reports that before the launcher sees rank 1 end.
TestVerdict verdict_after_a_lost_peer(RankResult lost, std::vector<RankReport> reports) {
  reports.push_back({.kind = RankReport::Kind::consequence, .rank = 0, .text = "peer lost"});
  reports.push_back({.kind = RankReport::Kind::test_over, .rank = 0});
  lost.end_time = Clock::now() + Milliseconds(1);
  const JobResult job{.failure = "failed", .first_failed = 0, .ranks = {{.rank = 0, .exit_status = 1}, lost}};
  return judge_ranks({}, job, reports);
}

TEST(HarnessOutcome, TheCauseComesBeforeAnEarlierReportOfItsEffect) {
  const TestVerdict verdict = verdict_after_a_lost_peer({.rank = 1, .signal = SIGSEGV}, {});
  ASSERT_EQ(verdict.failures.size(), 2U);
  EXPECT_THAT(verdict.failures[0].text, StartsWith("Rank 1 of 2 failed first: It was killed by SIGSEGV"));
  EXPECT_EQ(verdict.failures[1].text, "Rank 0 of 2 failed: peer lost");
}

TEST(HarnessOutcome, LosingARankThatSkippedIsNoFailure) {
  const TestVerdict verdict = verdict_after_a_lost_peer(
      {.rank = 1, .exit_status = skip_status},
      {{.kind = RankReport::Kind::skip, .rank = 1}, {.kind = RankReport::Kind::test_over, .rank = 1}});
  EXPECT_TRUE(verdict.failures.empty());
  EXPECT_TRUE(verdict.skip);
}

}  // namespace
}  // namespace collectives::detail
