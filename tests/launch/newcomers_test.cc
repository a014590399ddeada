// `collectives run --max-replacements` and `--join`.
#include <gmock/gmock.h>

#include <csignal>

#include "launch/run_fixture.h"

namespace collectives::detail {
namespace {

class LaunchedNewcomers : public SeveralNodes {
 protected:
  static constexpr const char* job = "exec " ELASTIC_JOB_PROGRAM;

  Process& join(int count, const Words& before = {}) {
    return start({"-n", std::to_string(count), "--join", "127.0.0.1:" + port()}, job, before);
  }
  void expect_success(const std::vector<Process*>& launchers) {
    release("finish");
    for (Process* launcher : launchers) EXPECT_EQ(launcher->wait(), 0) << launcher->err();
  }
  static void expect_text(Process& launcher, const std::string& text) {
    EXPECT_THAT(launcher.err(), ::testing::HasSubstr(text));
  }
};

TEST_F(LaunchedNewcomers, ReplaceKilledAndStoppedRanksUpToTheLimit) {
  Process& launcher =
      start({"-n", "3", "--max-replacements", "3", "--prefix-output"}, job, {"env", "COLLECTIVES_TIMEOUT=5"});
  ::kill(pid_of("place 0 of 0, 1, 2"), SIGKILL);
  ::kill(pid_of("place 2 of 3, 1, 2"), SIGSTOP);
  ::kill(pid_of("place 0 of 3, 1, 4"), SIGKILL);
  ::kill(pid_of("place 1 of 5, 1, 4"), SIGKILL);
  EXPECT_EQ(launcher.wait(), 1);
  expect_text(launcher, "the job has left out rank 2");
  expect_text(launcher, "[0] timeout in group");
  expect_text(launcher, "0 of 1 newcomers came");
}

TEST_F(LaunchedNewcomers, ARankThatFailsBeforeInitIsStartedAgainAsItself) {
  Process& launcher = start({"-n", "2", "--max-replacements", "1"},
                            std::string("[ $RANK = 1 ] && mkdir once && exit 3; ") + job);
  pid_of("place 1 of 0, 1");
  expect_success({&launcher});
}

TEST_F(LaunchedNewcomers, AreNotKeptWaitingByAJobThatHasLostAllItsRanks) {
  Process& launcher = start({"-n", "2", "--max-replacements", "5"}, job);
  const std::array pids = {pid_of("place 0 of 0, 1"), pid_of("place 1 of 0, 1")};
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const int pid : pids) ::kill(pid, signal);
  }
  EXPECT_EQ(launcher.wait(), 1);
  expect_text(launcher, "no rank succeeded");
}

TEST_F(LaunchedNewcomers, ASpareThatWaitsIsTakenFirstAndOneThatIsNotNeededIsNoFailure) {
  Process& launcher = start({"-n", "2", "--max-replacements", "1", "--master-port", port()}, job);
  const int victim = pid_of("place 1 of 0, 1");
  Process& spare = start({"-n", "1", "--join", "localhost:" + port()}, std::string("ready spare; ") + job,
                         {"env", "COLLECTIVES_LOG=info"});
  EXPECT_TRUE(eventually([&] { return spare.err().find("waiting") != std::string::npos; }));
  ::kill(victim, SIGKILL);
  EXPECT_EQ(pid_of("place 1 of 0, 2"), pid_of("spare"));
  Process& unneeded =
      start({"-n", "1", "--join", "localhost:" + port()}, job, {"env", "COLLECTIVES_LOG=info"});
  EXPECT_TRUE(eventually([&] { return unneeded.err().find("waiting") != std::string::npos; }));
  expect_success({&launcher, &spare, &unneeded});
}

TEST_F(LaunchedNewcomers, GrowAJobOfOneRankButOnlyWithItsSecret) {
  Process& launcher = start({"-n", "1", "--master-port", port()}, job);
  release("grow");
  Process& stranger = join(1, {"env", "COLLECTIVES_TOKEN=another"});
  EXPECT_EQ(stranger.wait(), 1);
  expect_text(stranger, "the secrets differ");
  Process& joiner = join(2);
  pid_of("place 2 of 0, 1, 2");
  expect_success({&launcher, &joiner});
}

TEST_F(LaunchedNewcomers, ComeToAJobThatHasLostItsFirstLauncher) {
  const Words flags = {"-n", "2", "--max-replacements", "2"};
  Process& first = node(0, 2, flags, job);
  Process& second = node(1, 2, flags, job);
  ::kill(pid_of("place 3 of 0, 1, 2, 3"), SIGKILL);
  pid_of("place 0 of 0, 1, 2, 4");
  first.signal(SIGKILL);
  first.wait();
  Process& joiner = join(2);
  ::kill(pid_of("place 2 of 5, 6, 2, 4"), SIGKILL);
  pid_of("place 2 of 5, 6, 7, 4");
  expect_success({&second, &joiner});
}

TEST_F(LaunchedNewcomers, ReplaceAStoppedRankThatIsAloneOnItsNode) {
  const Words flags = {"-n", "1", "--max-replacements", "1"};
  const std::vector nodes = {&node(0, 3, flags, job), &node(1, 3, flags, job), &node(2, 3, flags, job)};
  ::kill(pid_of("place 0 of 0, 1, 2"), SIGSTOP);
  pid_of("place 0 of 3, 1, 2");
  expect_success(nodes);
}

TEST_F(LaunchedNewcomers, ALauncherThatIsStartedAgainIsToldHowToJoin) {
  const Words flags = {"-n", "1", "--keep-going"};
  Process& first = node(0, 2, flags, job);
  Process& second = node(1, 2, flags, job);
  pid_of("place 1 of 0, 1");
  second.signal(SIGKILL);
  Process& again = node(1, 2, flags, job);
  EXPECT_EQ(again.wait(), 1);
  expect_text(again, "is already running; bring this node's ranks");
  Process& joiner = node(1, 2, flags, job, {"env", "COLLECTIVES_JOIN=1"});
  pid_of("place 1 of 0, 2");
  expect_success({&first, &joiner});
}

TEST_F(LaunchedNewcomers, OneThatCannotBeStartedHarmsNoRank) {
  Process& launcher =
      start({"-n", "1"}, std::string("ln -s " ELASTIC_JOB_PROGRAM " job; unset COLLECTIVES_TOKEN; exec ") +
                             COLLECTIVES_PROGRAM + " run -n 2 --max-replacements 1 --master-port " + port() +
                             " -- ./job");
  const int victim = pid_of("place 1 of 0, 1");
  EXPECT_EQ(start({"-n", "1"}, "rm job").wait(), 0);
  ::kill(victim, SIGKILL);
  EXPECT_TRUE(eventually([&] { return launcher.err().find("rank 1 is not replaced") != std::string::npos; }));
  Process& joiner = join(1);
  pid_of("place 1 of 0, 2");
  expect_success({&launcher, &joiner});
}

TEST_F(LaunchedNewcomers, WrongFlagsAreRefused) {
  const std::vector<std::pair<Words, std::string>> cases = {
      {{"--join", "node-a"}, "host:port"},
      {{"--join", ""}, "HOST:PORT"},
      {{"--join", "localhost:1", "--master-port", "2"}, "cannot go with --join"},
      {{"--max-replacements", "-1"}, "--max-replacements"}};
  for (auto [flags, text] : cases) {
    flags.insert(flags.begin(), {"-n", "1"});
    Process& launcher = start(flags, "true");
    EXPECT_EQ(launcher.wait(), 2);
    expect_text(launcher, text);
  }
}

}  // namespace
}  // namespace collectives::detail
