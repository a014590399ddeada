// Tests that use the harness and must pass.
#include <collectives/testing.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>

#include "base/config.h"
#include "bootstrap/join.h"
#include "support/scratch.h"

namespace collectives::detail {
namespace {

using testing::rank;
using testing::run_ranks;

Admission join() {
  return join_from_environment({.config = Config::from_environment(), .name = "", .note = ""});
}

/// A folder of the test's that its ranks can write to.
class SharedFolder : public ::testing::Test {
 protected:
  testing::RankOptions options() const {
    return {
        .environment = [this](int) { return std::map<std::string, std::string>{{"SHARED", own_.path()}}; }};
  }
  static void leave(const std::string& name, const std::string& text) {
    std::ofstream(environment_variable("SHARED").value_or("") + "/" + name, std::ios::app) << text;
  }
  std::string found(const std::string& name) const { return own_.read(name); }
  const std::string& own_path() const { return own_.path(); }

 private:
  Scratch own_;
};

COLLECTIVES_TEST(Harness, RanksAreProcessesOfOneWorld, 3) {
  const Admission world = join();
  EXPECT_EQ(world.rank, rank());
  ASSERT_EQ(world.members.size(), 3U);
  EXPECT_EQ(world.members[rank()].pid, ::getpid());
  EXPECT_NE(world.members[(rank() + 1) % 3].pid, ::getpid());
}

TEST(Harness, TheTestItselfIsNoRank) { EXPECT_EQ(rank(), -1); }

TEST(Harness, EachRankGetsItsOwnVariables) {
  const auto environment = [](int index) {
    return std::map<std::string, std::string>{{"COLOUR", index == 0 ? "red" : "a=b c"}, {"LOCAL_RANK", "7"}};
  };
  run_ranks(2,
            [] {
              EXPECT_EQ(environment_variable("COLOUR"), rank() == 0 ? "red" : "a=b c");
              EXPECT_EQ(environment_variable("LOCAL_RANK"), "7");
            },
            {.environment = environment});
}

TEST_F(SharedFolder, EachCallRunsItsOwnBodyOnceOnEachRank) {
  for (const int ranks : {1, 3, 2}) {
    const std::string name = std::to_string(ranks);
    run_ranks(ranks, [&] { leave(name, "x"); }, options());
    EXPECT_EQ(found(name).size(), static_cast<std::size_t>(ranks));
  }
}

TEST_F(SharedFolder, RanksTearDownTheirFixtureAndSkipTheRestOfTheTest) {
  run_ranks(1, [&] { leave("folder", own_path()); }, options());
  EXPECT_EQ(rank(), -1);
  ASSERT_NE(found("folder"), "");
  EXPECT_FALSE(std::filesystem::exists(found("folder")));
}

class WithParameter : public SharedFolder, public ::testing::WithParamInterface<int> {};

TEST_P(WithParameter, RanksSeeTheSameOne) {
  run_ranks(2, [&] { leave("seen", std::to_string(GetParam())); }, options());
  EXPECT_EQ(found("seen"), std::to_string(GetParam() * 11));
}
INSTANTIATE_TEST_SUITE_P(Harness, WithParameter, ::testing::Values(4, 5));

TEST(Harness, RanksThatMayDieOrStopAreNoFailure) {
  run_ranks(4,
            [] {
              EXPECT_EQ(join().members.size(), 4U);
              if (rank() == 0) (void)std::raise(SIGKILL);
              if (rank() == 1) (void)std::raise(SIGSTOP);
              if (rank() == 2) std::_Exit(3);
            },
            {.may_die = {0, 1, 2}});
}

}  // namespace
}  // namespace collectives::detail
