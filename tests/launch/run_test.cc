// `collectives run`, as a user meets it.
#include <collectives/types.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>
#include <set>

#include "launch/cores.h"
#include "launch/run_fixture.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

TEST_F(RunCommand, GivesRanksTorchrunsVariables) {
  Process& job = start({"-n", "2"},
                       "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR "
                       "$((MASTER_PORT > 0 && MASTER_PORT == COLLECTIVES_LAUNCHER_STORE)) "
                       "${TORCHELASTIC_USE_AGENT_STORE-unset} $COLLECTIVES_TOKEN",
                       {"env", "RANK=7", "TORCHELASTIC_USE_AGENT_STORE=True", "COLLECTIVES_TOKEN=mine"});
  EXPECT_EQ(job.wait(), 0);
  EXPECT_THAT(sorted_lines(job.out()),
              ElementsAre("0 2 0 2 0 127.0.0.1 1 unset mine", "1 2 1 2 0 127.0.0.1 1 unset mine"));
  EXPECT_EQ(job.err(), "");
}

TEST_F(RunCommand, PassesArgumentsOnUnchanged) {
  Process job(
      {COLLECTIVES_PROGRAM, "run", "-n", "1", "--", "printf", "<%s>", "[a,b]", "", "--", "-n", "$X y"});
  EXPECT_EQ(job.wait(), 0);
  EXPECT_EQ(job.out(), "<[a,b]><><--><-n><$X y>");
}

TEST_F(RunCommand, OnlyRankZeroReadsTheInput) {
  Process& job = start({"-n", "2"}, "[ $RANK = 1 ] || await one; echo $RANK:$(cat); ready one", {}, "text");
  EXPECT_EQ(job.wait(), 0);
  EXPECT_THAT(sorted_lines(job.out()), ElementsAre("0:text", "1:"));
}

TEST_F(RunCommand, PrefixesWholeLinesOfEachStream) {
  Process& job = start({"-n", "2", "--prefix-output"},
                       "printf a; ready $RANK; await $((1 - RANK)); echo b; echo oops >&2; printf end");
  EXPECT_EQ(job.wait(), 0);
  EXPECT_THAT(sorted_lines(job.out()), ElementsAre("[0] ab", "[0] end", "[1] ab", "[1] end"));
  EXPECT_THAT(sorted_lines(job.err()), ElementsAre("[0] oops", "[1] oops"));
}

TEST_F(RunCommand, LosesNoneOfALongPrefixedOutput) {
  Process& job = start({"-n", "2", "--prefix-output"}, "seq 30000");
  EXPECT_EQ(job.wait(), 0);
  const Words lines = sorted_lines(job.out());
  EXPECT_EQ(std::set(lines.begin(), lines.end()).size(), 60000U);
}

TEST_F(RunCommand, EndsWhenTheReaderOfItsOutputHasGone) {
  Process& job = start({"-n", "1", "--prefix-output"}, "exec yes", {"sh", "-c", R"("$@" | head -n 1)", "sh"});
  EXPECT_EQ(job.wait(), 0);
  EXPECT_EQ(job.out(), "[0] y\n");
  EXPECT_THAT(job.err(), HasSubstr("SIGPIPE"));
}

TEST_F(RunCommand, BindsRanksToDifferentCoresUnlessToldNotTo) {
  if (share_cores(allowed_cores(), 2).empty()) GTEST_SKIP() << "needs two CPUs";
  const std::string script = "grep Cpus_allowed_list /proc/self/status";
  Process& bound = start({"-n", "2"}, script);
  Process& free = start({"-n", "2", "--no-bind"}, script);
  ASSERT_EQ(bound.wait(), 0);
  ASSERT_EQ(free.wait(), 0);
  EXPECT_NE(sorted_lines(bound.out()).at(0), sorted_lines(bound.out()).at(1));
  EXPECT_THAT(read_file("/proc/self/status"), HasSubstr(sorted_lines(free.out()).at(0) + "\n"));
}

TEST(Cores, AreSharedWholeWherePossible) {
  const std::vector<CpuList> cores{{0, 4}, {1, 5}, {2, 6}};
  EXPECT_THAT(share_cores(cores, 1), ElementsAre(CpuList{0, 4, 1, 5, 2, 6}));
  EXPECT_THAT(share_cores(cores, 2), ElementsAre(CpuList{0, 4, 1, 5}, CpuList{2, 6}));
  EXPECT_EQ(share_cores(cores, 3), cores);
  for (const int ranks : {4, 5, 6}) {
    const auto shares = share_cores(cores, ranks);
    ASSERT_EQ(shares.size(), static_cast<std::size_t>(ranks));
    EXPECT_THAT(shares, Each(Not(IsEmpty())));
    std::multiset<int> used;
    for (const CpuList& share : shares) used.insert(share.begin(), share.end());
    EXPECT_THAT(used, ElementsAre(0, 1, 2, 4, 5, 6));
  }
  EXPECT_THAT(share_cores(cores, 7), IsEmpty());
}

TEST_F(RunCommand, NamesTheFirstFailureAndEndsStubbornAndStoppedRanks) {
  Process& job = start({"-n", "3", "--kill-after", "0"}, R"(case $RANK in
      0) trap '' TERM; ready 0; sleep 600;;
      1) ready 1; kill -STOP $$;;
      2) await 0; await 1; exit 3;; esac)");
  EXPECT_EQ(job.wait(), 1);
  EXPECT_THAT(job.err(), AllOf(ContainsRegex("rank 2 .* failed first: it exited with status 3"),
                               HasSubstr("stopped ranks 0, 1")));
  EXPECT_EQ(process_state(pid_of("0")), '\0');
  EXPECT_EQ(process_state(pid_of("1")), '\0');
}

TEST_F(RunCommand, AfterAFailureTheOthersGetSigtermEvenIfStopped) {
  Process& job = start({"-n", "2", "--kill-after", "600"}, R"(case $RANK in
      0) trap 'echo cleaned up; exit' TERM; ready 0; kill -STOP $$;;
      1) await go; kill -KILL $$;; esac)");
  ASSERT_TRUE(eventually([pid = pid_of("0")] { return process_state(pid) == 'T'; }));
  release("go");
  EXPECT_EQ(job.wait(), 1);
  EXPECT_EQ(job.out(), "cleaned up\n");
  EXPECT_THAT(job.err(), ContainsRegex("rank 1 .* failed first: it was killed by SIGKILL"));
}

TEST_F(RunCommand, ForwardsSignals) {
  Process& job = start({"-n", "2", "--kill-after", "600"},
                       "trap 'ready usr$RANK' USR1; trap 'echo term; exit' TERM; ready $RANK; "
                       "while :; do sleep 0.01; done");
  for (const char* name : {"0", "1"}) pid_of(name);
  job.signal(SIGUSR1);
  for (const char* name : {"usr0", "usr1"}) pid_of(name);
  job.signal(SIGTERM);
  EXPECT_EQ(job.wait(), 1);
  EXPECT_EQ(job.out(), "term\nterm\n");
  EXPECT_THAT(job.err(), HasSubstr("stopped by SIGTERM"));
}

TEST_F(RunCommand, ASecondInterruptKillsAtOnce) {
  Process& job = start({"-n", "1", "--kill-after", "600"},
                       "trap 'ready heard' INT; ready 0; while :; do sleep 0.01; done");
  pid_of("0");
  job.signal(SIGINT);
  pid_of("heard");
  EXPECT_TRUE(job.running());
  job.signal(SIGINT);
  EXPECT_EQ(job.wait(), 1);
}

TEST_F(RunCommand, SuspendsAndResumesWithItsRanks) {
  Process& job = start({"-n", "1"}, "ready 0; exec sleep 600");
  const int rank = pid_of("0");
  ASSERT_TRUE(eventually([&] { return read_file(fmt::format("/proc/{}/comm", rank)) == "sleep\n"; }));
  job.signal(SIGTSTP);
  ASSERT_TRUE(eventually([&] { return process_state(rank) == 'T' && process_state(job.pid()) == 'T'; }));
  job.signal(SIGCONT);
  EXPECT_TRUE(eventually([&] { return process_state(rank) == 'S'; }));
}

TEST_F(RunCommand, IgnoresHangupUnderNohup) {
  Process& job = start({"-n", "1"}, "ready 0; await go", {"nohup"});
  pid_of("0");
  job.signal(SIGHUP);
  release("go");
  EXPECT_EQ(job.wait(), 0);
}

TEST_F(RunCommand, LeavesNoDescendantWhenItGetsSigkill) {
  Process& job = start({"-n", "2"},
                       "trap '' TERM HUP; sleep 600 & ready child$RANK $!; "
                       "(setsid sh -c 'sleep 600 & echo $! > new$RANK; mv new$RANK daemon$RANK; wait' &); "
                       "ready $RANK; wait");
  std::vector<int> pids;
  for (const char* name : {"0", "1", "child0", "child1", "daemon0", "daemon1"}) pids.push_back(pid_of(name));
  job.signal(SIGKILL);
  EXPECT_EQ(job.wait(), -SIGKILL);
  for (const int pid : pids) EXPECT_TRUE(ends(pid));
}

TEST_F(RunCommand, LeavesNoDescendantWhenItSucceeds) {
  Process& job = start({"-n", "1", "--prefix-output"}, "setsid sleep 600 & ready daemon $!");
  EXPECT_EQ(job.wait(), 0);
  EXPECT_EQ(process_state(pid_of("daemon")), '\0');
}

TEST_F(RunCommand, RanksDieWithTheirReaper) {
  Process& job = start({"-n", "1"}, "ready 0; kill -KILL $PPID; exec sleep 600");
  EXPECT_EQ(job.wait(), 1);
  EXPECT_THAT(job.err(), HasSubstr("parent process"));
  EXPECT_TRUE(ends(pid_of("0")));
}

TEST_F(RunCommand, TwentyJobsAtOnceHavePortsAndTokensOfTheirOwn) {
  std::vector<Process*> jobs(20);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    jobs[i] = &start({"-n", "1"},
                     fmt::format("echo $MASTER_PORT; echo $COLLECTIVES_TOKEN; ready {}; "
                                 "until [ -e go ]; do sleep 0.2; done",
                                 i),
                     {"env", "-u", "COLLECTIVES_TOKEN"});
  }
  for (std::size_t i = 0; i < jobs.size(); ++i) pid_of(std::to_string(i));
  release("go");
  std::set<std::string> distinct;
  for (Process* job : jobs) {
    EXPECT_EQ(job->wait(), 0) << job->err();
    for (const std::string& line : sorted_lines(job->out())) distinct.insert(line);
  }
  EXPECT_EQ(distinct.size(), 40U);
}

TEST_F(RunCommand, KeepGoingOutlivesRankZero) {
  Process& job = start({"-n", "2", "--keep-going", "--kill-after", "0"},
                       "[ $RANK = 0 ] && kill -KILL $$; await go; sleep 1.2; echo done");
  ASSERT_TRUE(eventually([&] { return !job.err().empty(); }));
  release("go");
  EXPECT_EQ(job.wait(), 0);
  EXPECT_EQ(job.out(), "done\n");
  EXPECT_THAT(job.err(), ContainsRegex("rank 0 .* was killed by SIGKILL.*the other ranks go on"));
}

TEST_F(RunCommand, KeepGoingEndsAStoppedRankOnlyAfterTheOthers) {
  Process& job = start(
      {"-n", "2", "--keep-going", "--kill-after", "0"},
      "[ $RANK = 0 ] && { ready sleeper; kill -STOP $$; }; await go; sleep 0.6; ready slept; await end");
  const int sleeper = pid_of("sleeper");
  ASSERT_TRUE(eventually([&] { return process_state(sleeper) == 'T'; }));
  release("go");
  pid_of("slept");
  EXPECT_EQ(process_state(sleeper), 'T');
  release("end");
  EXPECT_EQ(job.wait(), 0);
  EXPECT_THAT(job.err(), HasSubstr("rank 0 stayed stopped after the others had ended"));
}

TEST_F(RunCommand, KeepGoingFailsWhenNoRankSucceeds) {
  Process& job = start({"-n", "2", "--keep-going"}, "exit 4");
  EXPECT_EQ(job.wait(), 1);
  EXPECT_THAT(job.err(), HasSubstr("no rank succeeded"));
}

TEST_F(RunCommand, KeepGoingFailsWhenTheLastRankDoes) {
  Process& job = start({"-n", "2", "--keep-going"}, "[ $RANK = 1 ] && { ready 1; exit; }; await go; exit 4");
  ASSERT_TRUE(eventually([pid = pid_of("1")] { return process_state(pid) == '\0'; }));
  release("go");
  EXPECT_EQ(job.wait(), 1);
  EXPECT_THAT(job.err(), ContainsRegex("rank 0 .* exited with status 4, and no rank went on"));
}

TEST(Program, PrintsItsVersion) {
  Process program({COLLECTIVES_PROGRAM, "--version"});
  EXPECT_EQ(program.wait(), 0);
  EXPECT_EQ(program.out(), fmt::format("collectives {}\n", version()));
}

TEST(Program, ExplainsBadInput) {
  const Fd taken = listen_tcp("127.0.0.1", 0);
  const std::string port = std::to_string(local_port(taken.get()));
  const std::vector<std::tuple<Words, int, std::string>> cases{
      {{}, 2, "subcommand is required"},
      {{"walk"}, 2, "walk"},
      {{"run", "--", "true"}, 2, "-n is required"},
      {{"run", "-n", "0", "--", "true"}, 2, "from 1 to 4096"},
      {{"run", "-n", "two", "--", "true"}, 2, R"("two")"},
      {{"run", "-n", "1"}, 2, "no program to run"},
      {{"run", "-n", "1", "true"}, 2, R"(goes after "--")"},
      {{"run", "-n", "1", "--fast", "--", "true"}, 2, R"("--fast" is not a flag)"},
      {{"run", "-n", "1", "--node-rank", "1", "--", "true"}, 2, "node rank is 1, but must be from 0 to 0"},
      {{"run", "-n", "1", "--nnodes", "2", "--node-rank", "0", "--", "true"}, 2, "needs --master-addr"},
      {{"run", "-n", "1", "--master-addr", "localhost:1", "--", "true"}, 2, "without a port"},
      {{"run", "-n", "1", "--master-port", "70000", "--", "true"}, 2, "65535"},
      {{"run", "-n", "1", "--master-port", port, "--", "true"}, 1, port},
      {{"run", "-n", "2", "--", "./absent"}, 1, R"(cannot execute "./absent": No such file)"},
      {{"run", "-n", "2", "--", "./in"}, 1, R"(cannot execute "./in": Permission denied)"},
  };
  for (auto [words, status, message] : cases) {
    words.insert(words.begin(), COLLECTIVES_PROGRAM);
    Process program(words);
    EXPECT_EQ(program.wait(), status) << message;
    EXPECT_THAT(program.err(), HasSubstr(message));
    EXPECT_EQ(program.out(), "");
  }
}

}  // namespace
}  // namespace collectives::detail
