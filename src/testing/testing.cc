#include <collectives/testing.h>

#include <fcntl.h>
#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "base/config.h"
#include "base/errors.h"
#include "launch/launch.h"
#include "testing/report.h"
#include "testing/verdict.h"

namespace collectives::detail {
namespace {

/// Holds "<rank> <call> <descriptor of the report file> <test name>" in a rank.
constexpr const char* assignment_variable = "COLLECTIVES_TEST_RANK";

std::string full_name(const ::testing::TestInfo& test) {
  return fmt::format("{}.{}", test.test_suite_name(), test.name());
}

/// Drops the failures of every thread while it lives.
class FailuresIgnored : public ::testing::ScopedFakeTestPartResultReporter {
 public:
  FailuresIgnored() : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr) {}
  void ReportTestPartResult(const ::testing::TestPartResult& /*result*/) override {}
};

/// Counts each test's calls to run_ranks(), and in a rank sends the results to the test. GoogleTest owns it.
class Harness : public ::testing::EmptyTestEventListener {
 public:
  Harness() {
    const auto assignment = environment_variable(assignment_variable);
    if (!assignment) return;
    std::istringstream stream(*assignment);
    std::getline(stream >> rank_ >> own_call_ >> reports_ >> std::ws, own_test_);
    // Programs that this rank starts are not ranks.
    ::unsetenv(assignment_variable);
    ::fcntl(reports_, F_SETFD, FD_CLOEXEC);
    // A rank that crashes or is killed must not take its last lines with it.
    (void)std::setvbuf(stdout, nullptr, _IONBF, 0);
  }

  int rank() const noexcept { return rank_; }
  int next_call() noexcept { return calls_++; }

  void run_as_rank(const std::string& test, const std::function<void()>& body) {
    if (in_body_) throw_invalid("run_ranks() cannot be called from the body of another");
    const int call = next_call();
    if (test == own_test_ && call < own_call_) {
      // Until its own call, the test is checking the work of earlier ranks, which this process never ran.
      if (!ignored_) ignored_.emplace();
      return;
    }
    if (test == own_test_ && call == own_call_) run_body(body);
    // GoogleTest takes this exception as the end of a test, and goes on to tear down the fixture.
    throw ::testing::AssertionException(
        ::testing::TestPartResult(::testing::TestPartResult::kSuccess, nullptr, -1, ""));
  }

 private:
  void run_body(const std::function<void()>& body) {
    ignored_.reset();
    // The test prints the failures, so here they would only be repeated in the rank's output.
    ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
    const std::unique_ptr<TestEventListener> printer(listeners.Release(listeners.default_result_printer()));
    send({.kind = RankReport::Kind::entered});
    in_body_ = true;
    try {
      body();
    } catch (const Error& error) {
      const bool blames_others =
          !error.culprits().empty() && std::ranges::count(error.culprits(), rank_) == 0;
      if (blames_others) failure_kind_ = RankReport::Kind::consequence;
      fail(fmt::format("Uncaught collectives::Error ({}): {}", to_string(error.code()), error.what()));
    } catch (const ::testing::AssertionException&) {
      fail("An assertion ended the body.");
    } catch (const std::exception& error) {
      fail(fmt::format("Uncaught exception: {}", error.what()));
    } catch (...) {
      fail("Uncaught exception that is no std::exception.");
    }
    in_body_ = false;
    // A forked child that comes this far must not run on as a second copy of the rank.
    if (::getpid() != pid_) std::_Exit(::testing::Test::HasFailure() ? 1 : 0);
    send({.kind = RankReport::Kind::left});
  }

  static void fail(const std::string& text) { ADD_FAILURE_AT(nullptr, -1) << text; }

  void send(RankReport report) const {
    report.rank = rank_;
    if (rank_ >= 0) append_report(reports_, report);
  }

  void OnTestStart(const ::testing::TestInfo& /*test*/) override { calls_ = 0; }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.passed()) return;
    skipped_ = skipped_ || result.skipped();
    std::string_view text = result.message();
    if (constexpr std::string_view bare = "Failed\n"; text.starts_with(bare)) text.remove_prefix(bare.size());
    send({.kind = result.skipped() ? RankReport::Kind::skip : failure_kind_,
          .file = result.file_name() != nullptr ? result.file_name() : "",
          .line = result.line_number(),
          .text = std::string(text)});
  }

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override { ignored_.reset(); }

  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override {
    send({.kind = RankReport::Kind::test_over});
    if (rank_ >= 0 && skipped_) std::_Exit(skip_status);
  }

  int calls_ = 0;
  int rank_ = -1;
  pid_t pid_ = ::getpid();
  int own_call_ = -1;
  int reports_ = -1;
  std::string own_test_;
  bool in_body_ = false;
  bool skipped_ = false;
  RankReport::Kind failure_kind_ = RankReport::Kind::failure;
  std::optional<FailuresIgnored> ignored_;
};

Harness& harness() {
  static Harness* const instance = [] {
    auto* made = new Harness;
    ::testing::UnitTest::GetInstance()->listeners().Append(made);
    return made;
  }();
  return *instance;
}

// Listens from before main(), so that the harness needs no main() of its own.
[[maybe_unused]] const Harness& listening = harness();

/// This program with its own arguments, told to run one test once.
std::vector<std::string> rank_command(std::string test) {
  std::vector<std::string> command{this_program()};
  std::ifstream arguments("/proc/self/cmdline");
  std::string argument;
  std::getline(arguments, argument, '\0');
  while (std::getline(arguments, argument, '\0')) {
    if (!argument.starts_with("--gtest_") && !argument.starts_with("-gtest_")) command.push_back(argument);
  }
  const auto splits_filter = [](char letter) { return letter == ':' || letter == '-'; };
  std::ranges::replace_if(test, splits_filter, '?');
  command.insert(command.end(),
                 {"--gtest_filter=" + test, "--gtest_also_run_disabled_tests", "--gtest_brief=1",
                  fmt::format("--gtest_random_seed={}", ::testing::UnitTest::GetInstance()->random_seed())});
  return command;
}

/// Removes what would have a rank repeat the test, leave it to another shard, or write the test's files.
EnvironmentChanges without_googletest_settings() {
  EnvironmentChanges changes{{"XML_OUTPUT_FILE", std::nullopt}, {"TEST_PREMATURE_EXIT_FILE", std::nullopt}};
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (name.starts_with("GTEST_") || name.starts_with("TESTBRIDGE_")) changes[name] = std::nullopt;
  }
  return changes;
}

TestVerdict start_ranks(const std::string& test, int call, int ranks, const testing::RankOptions& options) {
  for (const int rank : options.may_die) {
    if (rank < 0 || rank >= ranks)
      throw_invalid("may_die has {}, but the ranks are 0 to {}", rank, ranks - 1);
  }
  if (options.timeout.count() <= 0) {
    throw_invalid("the timeout is {} ms, but must be positive", options.timeout.count());
  }
  const Fd reports = make_report_file();
  const auto environment = [&](int rank) {
    EnvironmentChanges changes = without_googletest_settings();
    if (options.environment) {
      for (const auto& [name, value] : options.environment(rank)) changes[name] = value;
    }
    changes[assignment_variable] = fmt::format("{} {} {} {}", rank, call, reports.get(), test);
    return changes;
  };
  const JobSpec spec{.command = rank_command(test),
                     .ranks = ranks,
                     .environment = environment,
                     .directory = ::testing::UnitTest::GetInstance()->original_working_dir(),
                     .bind = false,
                     .output = OutputMode::capture,
                     .may_die = options.may_die,
                     .timeout = options.timeout,
                     .kill_after = Milliseconds(0)};
  const JobResult job = run_job(spec);
  return judge_ranks(spec, job, read_reports(reports.get()));
}

void fail_test(const TestFailure& finding, const std::source_location& caller) {
  const bool placed = !finding.file.empty();
  GTEST_FAIL_AT(placed ? finding.file.c_str() : caller.file_name(),
                placed ? finding.line : static_cast<int>(caller.line()))
      << finding.text;
}

}  // namespace
}  // namespace collectives::detail

namespace collectives::testing {

void run_ranks(int ranks, const std::function<void()>& body, const RankOptions& options,
               std::source_location caller) {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  if (test == nullptr) detail::throw_invalid("run_ranks() must be called while a test is running");
  if (rank() >= 0) {
    detail::harness().run_as_rank(detail::full_name(*test), body);
    return;
  }

  detail::TestVerdict verdict;
  try {
    verdict = detail::start_ranks(detail::full_name(*test), detail::harness().next_call(), ranks, options);
  } catch (const Error& error) {
    verdict.failures.push_back({.text = fmt::format("run_ranks(): {}", error.what())});
  }
  for (const detail::TestFailure& finding : verdict.failures) detail::fail_test(finding, caller);
  fmt::print("{}", verdict.other_output);
  if (verdict.skip) GTEST_SKIP() << *verdict.skip;
}

int rank() { return detail::harness().rank(); }

}  // namespace collectives::testing
