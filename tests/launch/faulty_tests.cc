// Tests that go wrong on purpose. harness_failure_test.cc runs them and reads the reports.
#include <collectives/testing.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

namespace {

using collectives::testing::rank;
using collectives::testing::run_ranks;

std::string own_flag;

[[noreturn]] void hang() {
  while (true) ::pause();
}

COLLECTIVES_TEST(Faulty, Assertion, 3) {
  if (rank() != 1) hang();
  std::printf("the next line is %d\n", __LINE__ + 1);
  ASSERT_EQ(rank(), 100) << "my own words";
}

COLLECTIVES_TEST(Faulty, AssertionOnAnotherThread, 1) {
  std::thread([] { ADD_FAILURE() << "from a thread"; }).join();
}

COLLECTIVES_TEST(Faulty, Crash, 2) {
  if (rank() == 0) hang();
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  std::printf("last words");
  std::abort();
}

TEST(Faulty, Hang) { run_ranks(1, hang, {.timeout = std::chrono::milliseconds(300)}); }

COLLECTIVES_TEST(Faulty, Exception, 1) { throw std::runtime_error("out of cheese"); }

COLLECTIVES_TEST(Faulty, EarlyExit, 2) {
  if (rank() == 1) std::_Exit(0);
}

// As a sanitizer does when it finds a leak.
COLLECTIVES_TEST(Faulty, ReportAtExit, 1) {
  (void)std::atexit([] {
    (void)std::fputs("16 bytes leaked\n", stderr);
    std::_Exit(23);
  });
}

TEST(Faulty, AssertionOnARankThatMayDie) {
  run_ranks(1,
            [] {
              ADD_FAILURE() << "before dying";
              (void)std::raise(SIGKILL);
            },
            {.may_die = {0}});
}

TEST(Faulty, SecondCall) {
  run_ranks(1, [] {});
  run_ranks(1, [] { FAIL() << "in the second"; });
}

TEST(Faulty, BodyNeverReached) {
  if (rank() == 0) return;
  run_ranks(1, [] {});
}

class FaultyFixture : public testing::Test {
  void TearDown() override { EXPECT_NE(rank(), 0) << "in TearDown"; }
};

TEST_F(FaultyFixture, TearDown) {
  run_ranks(1, [] {});
}

COLLECTIVES_TEST(Faulty, Nested, 1) {
  run_ranks(1, [] {});
}

TEST(Faulty, BadOptions) {
  run_ranks(0, [] {});
  run_ranks(2, [] {}, {.may_die = {2}});
  run_ranks(2, [] {}, {.timeout = std::chrono::milliseconds(-5)});
}

COLLECTIVES_TEST(Sound, Skip, 2) {
  if (rank() == 0) hang();
  GTEST_SKIP() << "no such device";
}

COLLECTIVES_TEST(Sound, Prints, 2) { std::printf("hello, %s\n", own_flag.c_str()); }

COLLECTIVES_TEST(Sound, DISABLED_Prints, 1) { std::printf("enabled\n"); }

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  own_flag = argc > 1 ? argv[1] : "nobody";
  return RUN_ALL_TESTS();
}
