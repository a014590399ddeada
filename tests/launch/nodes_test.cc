// `collectives run` on several nodes.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>

#include "launch/run_fixture.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST_F(SeveralNodes, NumberTheirRanksInNodeOrder) {
  const std::string script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK";
  Process& second = node(1, 2, {"-n", "2"}, script);
  Process& first = node(0, 2, {"-n", "1"}, script);
  EXPECT_EQ(first.wait(), 0) << first.err();
  EXPECT_EQ(second.wait(), 0) << second.err();
  EXPECT_THAT(sorted_lines(first.out()), ElementsAre("0 3 0 1 0"));
  EXPECT_THAT(sorted_lines(second.out()), ElementsAre("1 3 0 2 1", "2 3 1 2 1"));
}

TEST_F(SeveralNodes, AllStopAndNameTheRankThatFailed) {
  const std::string script = "[ $RANK = 2 ] && exit 9; sleep 600";
  const std::vector nodes{&node(0, 3, {"-n", "1"}, script), &node(1, 3, {"-n", "1"}, script),
                          &node(2, 3, {"-n", "1"}, script)};
  for (Process* launcher : nodes) {
    EXPECT_EQ(launcher->wait(), 1);
    EXPECT_THAT(launcher->err(), ContainsRegex("rank 2 .* failed first: it exited with status 9"));
  }
}

TEST_F(SeveralNodes, NodeZeroStaysUntilTheOthersFinishAndSharesTheirOutcome) {
  Process& first = node(0, 2, {"-n", "1"}, "ready 0");
  Process& second = node(1, 2, {"-n", "1"}, "await go; exit 5");
  ASSERT_TRUE(ends(pid_of("0")));
  release("go");
  EXPECT_EQ(second.wait(), 1);
  EXPECT_EQ(first.wait(), 1);
  EXPECT_THAT(first.err(), HasSubstr("status 5"));
}

TEST_F(SeveralNodes, UnderKeepGoingAllGoByTheRankThatEndedLast) {
  for (const int last_status : {0, 5}) {
    const std::string script = fmt::format(
        "[ $RANK = 0 ] && {{ ready reaper{0} $PPID; ready early{0}; exit {1}; }}; await go{0}; exit {0}",
        last_status, 5 - last_status);
    Process& first = node(0, 2, {"-n", "1", "--keep-going"}, script);
    Process& second = node(1, 2, {"-n", "1", "--keep-going"}, script);
    const int early = pid_of(fmt::format("early{}", last_status));
    ASSERT_TRUE(eventually([&] { return process_state(early) == '\0'; }));
    // Each has passed the news on once it sleeps again.
    for (const int pid : {pid_of(fmt::format("reaper{}", last_status)), first.pid()}) {
      ASSERT_TRUE(eventually([pid] { return process_state(pid) == 'S'; }));
    }
    release(fmt::format("go{}", last_status));
    for (Process* launcher : {&first, &second}) EXPECT_EQ(launcher->wait(), last_status == 0 ? 0 : 1);
  }
}

TEST_F(SeveralNodes, RefuseASecondLauncherOfARunningNode) {
  Process& first = node(0, 2, {"-n", "1"}, "await go");
  Process& second = node(1, 2, {"-n", "1"}, "ready 1; await go");
  pid_of("1");
  Process& intruder = node(1, 2, {"-n", "1"}, "echo started", {"env", "COLLECTIVES_TIMEOUT=20"});
  EXPECT_EQ(intruder.wait(), 1);
  EXPECT_THAT(intruder.err(), HasSubstr(fmt::format("2 processes claim rank 1: pid {}", second.pid())));
  release("go");
  EXPECT_EQ(first.wait(), 0);
}

class LostLauncher : public SeveralNodes, public ::testing::WithParamInterface<int> {};

TEST_P(LostLauncher, StopsTheOtherNode) {
  const int lost = GetParam();
  Process& victim = node(lost, 2, {"-n", "1"}, "ready victim; sleep 600");
  Process& other = node(1 - lost, 2, {"-n", "1"}, "ready other; sleep 600");
  for (const char* name : {"victim", "other"}) pid_of(name);
  victim.signal(SIGKILL);
  EXPECT_EQ(other.wait(), 1);
  EXPECT_THAT(other.err(), HasSubstr(fmt::format("lost the launcher of node {0} (rank {0} on", lost)));
}

TEST_P(LostLauncher, StopsNothingUnderKeepGoing) {
  Process& victim = node(GetParam(), 2, {"-n", "1", "--keep-going"}, "ready victim; sleep 600");
  Process& other = node(1 - GetParam(), 2, {"-n", "1", "--keep-going"}, "await go");
  pid_of("victim");
  victim.signal(SIGTERM);
  EXPECT_EQ(victim.wait(), 1);
  ASSERT_TRUE(eventually([&] { return other.err().find("lost the launcher") != std::string::npos; }));
  release("go");
  EXPECT_EQ(other.wait(), 0);
}
INSTANTIATE_TEST_SUITE_P(Node, LostLauncher, ::testing::Values(0, 1));

TEST_F(SeveralNodes, AMissingOneIsNamed) {
  Process& alone = node(0, 2, {"-n", "1"}, "echo started", {"env", "COLLECTIVES_TIMEOUT=1"});
  EXPECT_EQ(alone.wait(), 1);
  EXPECT_THAT(alone.err(), AllOf(HasSubstr("could not meet"), HasSubstr("rank 1")));
  EXPECT_EQ(alone.out(), "");
}

TEST_F(SeveralNodes, MustAgreeOnKeepGoing) {
  for (Process* launcher : {&node(0, 2, {"-n", "1"}, ":"), &node(1, 2, {"-n", "1", "--keep-going"}, ":")}) {
    EXPECT_EQ(launcher->wait(), 2);
    EXPECT_THAT(launcher->err(), HasSubstr("differ on --keep-going"));
  }
}

}  // namespace
}  // namespace collectives::detail
