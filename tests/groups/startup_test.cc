// Whole jobs: under real launchers, on awkward hosts, and under `collectives doctor`.
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <thread>

#include "groups/support.h"
#include "launch/process.h"
#include "support/network_namespaces.h"
#include "unit/bootstrap/support.h"

namespace collectives::test {
namespace {

using detail::eventually;
using detail::Process;
using detail::sorted_lines;
using ::testing::ContainsRegex;
using Words = std::vector<std::string>;

void expect_two_ranks_met(Process& launcher) {
  EXPECT_EQ(launcher.wait(), 0) << launcher.err();
  EXPECT_THAT(sorted_lines(launcher.out()),
              ElementsAre("rank 0 local 0 sum 3 on shm", "rank 1 local 1 sum 3 on shm"));
}

TEST(Launcher, TorchrunStartsAJobAndRestartsItAgainstItsLiveStore) {
  if (find_program("torchrun").empty()) GTEST_SKIP() << "torchrun is not on the PATH";
  Process launcher({"torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
                    "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", "--no-python",
                    SAMPLE_JOB, "crash-once"});
  // Loading PyTorch on a busy machine can outlast one wait.
  for (int waits = 0; waits < 4 && launcher.running(); ++waits) launcher.wait();
  expect_two_ranks_met(launcher);
}

TEST(Launcher, OpenMpi) {
  const std::string mpirun =
      find_program(find_program("mpirun.openmpi").empty() ? "mpirun" : "mpirun.openmpi");
  if (mpirun.empty()) GTEST_SKIP() << "mpirun is not on the PATH";
  Process version({mpirun, "--version"});
  version.wait();
  if (version.out().find("open-mpi.org") == std::string::npos) GTEST_SKIP() << mpirun << " is not Open MPI's";
  Process launcher(
      {mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", SAMPLE_JOB});
  expect_two_ranks_met(launcher);
}

TEST(Launcher, Mpich) {
  if (find_program("mpirun.mpich").empty()) GTEST_SKIP() << "mpirun.mpich is not on the PATH";
  Process launcher({"mpirun.mpich", "-hosts", "127.0.0.1", "-n", "2", SAMPLE_JOB});
  expect_two_ranks_met(launcher);
}

TEST(Launcher, AWorldOfOneInsideAnotherLauncherMustBeMeant) {
  if (find_program("mpirun.mpich").empty()) GTEST_SKIP() << "mpirun.mpich is not on the PATH";
  const auto start = [](const std::string& line) {
    const std::string words = R"(two="mpirun.mpich -hosts 127.0.0.1 -n 2"; one="$0 run -n 1 --"; )";
    return Process({"sh", "-c", words + line + R"( "$1")", COLLECTIVES_PROGRAM, SAMPLE_JOB});
  };
  for (const char* line : {"RANK=0 WORLD_SIZE=1 $two", "$two env RANK=0 WORLD_SIZE=1", "$one $two"}) {
    Process job = start(line);
    EXPECT_NE(job.wait(), 0) << line;
    EXPECT_THAT(job.err(), ContainsRegex("WORLD_SIZE is 1 .* PMI_SIZE is 2")) << line;
  }
  Process job = start("RANK=0 WORLD_SIZE=1 $two $one");
  EXPECT_EQ(job.wait(), 0) << job.err();
  EXPECT_EQ(job.out(), "rank 0 local 0 sum 1 on shm\nrank 0 local 0 sum 1 on shm\n");
}

/// A task of a step of two, which `srun --pty` or its shell has started. `script` gets the program as $0.
Process start_slurm_task(const std::string& rank, bool has_terminal, const std::string& script) {
  const std::string task = "export SLURM_TASK_PID=$$; exec bash -c '" + script + "' '" SAMPLE_JOB "'";
  Words command{"env",
                "SHELL=/bin/sh",
                "COLLECTIVES_TIMEOUT=20",
                "SLURM_JOB_ID=" + std::to_string(::getpid()),
                "SLURM_STEP_NODELIST=localhost",
                "SLURM_STEP_NUM_TASKS=2",
                "SLURM_PTY_PORT=40000",
                "SLURM_PROCID=" + rank};
  const Words runner =
      has_terminal ? Words{"script", "-qec", task, "/dev/null"} : Words{"setsid", "sh", "-c", task};
  command.insert(command.end(), runner.begin(), runner.end());
  return Process(command);
}

TEST(Launcher, AProgramInSrunsInteractiveShellIsAWorldOfOne) {
  Process shell = start_slurm_task("0", true, R"(set -m; "$0"; exit $?)");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(shell.out(), HasSubstr("rank 0 local 0 sum 1"));
}

TEST(Launcher, SlurmsTasksMeetWhetherOrNotTheyHaveATerminal) {
  for (const auto& [has_terminal, script] :
       {std::pair(true, R"(exec "$0")"), std::pair(true, R"("$0"; exit $?)"),
        std::pair(false, R"(timeout 60 "$0"; exit $?)")}) {
    Process first = start_slurm_task("0", has_terminal, script);
    Process second = start_slurm_task("1", false, script);
    EXPECT_EQ(first.wait(), 0) << script;
    EXPECT_EQ(second.wait(), 0) << script;
    EXPECT_THAT(first.out(), HasSubstr("rank 0 local 0 sum 3"));
  }
}

/// Ranks of jobs of two, which scripts have given one port.
class SharedPort : public ::testing::Test {
 protected:
  Process start(const std::string& rank, const std::string& mode = "") const {
    return Process({"env", "RANK=" + rank, "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1",
                    "MASTER_PORT=" + std::to_string(port_.number()), "COLLECTIVES_TIMEOUT=20", SAMPLE_JOB,
                    mode});
  }

 private:
  detail::ReservedPort port_;
};

TEST_F(SharedPort, ASecondJobIsRefusedAndTheFirstGoesOn) {
  Process zero = start("0", "spin");
  Process one = start("1", "spin");
  ASSERT_TRUE(eventually([&] { return !zero.out().empty() && !one.out().empty(); }));
  Process second_zero = start("0");
  Process second_one = start("1");
  EXPECT_EQ(second_zero.wait(), 1);
  EXPECT_THAT(second_zero.err(), ContainsRegex("cannot listen at localhost:.*another job"));
  EXPECT_EQ(second_one.wait(), 1);
  EXPECT_THAT(second_one.err(), HasSubstr("2 processes claim rank 1: pid " + std::to_string(one.pid())));
  EXPECT_TRUE(zero.running() && one.running());
}

/// Under Slurm rank 0 hosts the store, so its exit takes that away too.
TEST(Launcher, SlurmsTasksOutliveRankZeroAndAllExitQuietly) {
  const detail::Scratch folder;
  std::list<Process> tasks;
  for (const std::string rank : {"0", "1", "2"}) {
    tasks.emplace_back(Words{"env", "SLURM_JOB_ID=" + std::to_string(::getpid()), "SLURM_STEP_ID=0",
                             "SLURM_STEP_NODELIST=localhost", "SLURM_STEP_NUM_TASKS=3",
                             "SLURM_PROCID=" + rank, "SLURM_LOCALID=" + rank, SAMPLE_JOB, "outlive-rank-0"},
                       folder.path());
  }
  for (char rank = '0'; Process & task : tasks) {
    EXPECT_EQ(task.wait(), 0);
    EXPECT_EQ(task.out(), std::string("rank ") + rank + " local " + rank + " sum 6 on shm\n");
    EXPECT_EQ(task.err(), "");
    folder.write("rank-0-is-gone", "");
    ++rank;
  }
}

TEST(Launcher, TwentyJobsStartAtOnce) {
  std::list<Process> jobs;
  while (jobs.size() < 20) {
    jobs.emplace_back(Words{COLLECTIVES_PROGRAM, "run", "-n", "2", "--no-bind", "--", SAMPLE_JOB});
  }
  for (Process& job : jobs) expect_two_ranks_met(job);
}

TEST(Launcher, AJobRestartsAgainstALiveStore) {
  Process launcher(
      {COLLECTIVES_PROGRAM, "run", "-n", "2", "--", "sh", "-c", R"("$0" crash; exec "$0")", SAMPLE_JOB});
  expect_two_ranks_met(launcher);
}

TEST(Launcher, ItsSigkillLeavesNoRankAndNoSharedMemory) {
  Process launcher({COLLECTIVES_PROGRAM, "run", "-n", "2", "--no-bind", "--", SAMPLE_JOB, "spin"});
  ASSERT_TRUE(eventually([&] { return sorted_lines(launcher.out()).size() == 2; })) << launcher.err();
  std::vector<int> pids;
  for (const std::string& line : sorted_lines(launcher.out())) {
    pids.push_back(std::stoi(line.substr(line.rfind(' '))));
    // Memory without a name goes with the last process that maps it.
    Words shared = sorted_lines(detail::read_file("/proc/" + std::to_string(pids.back()) + "/maps"));
    std::erase_if(shared,
                  [](const std::string& mapping) { return mapping.find(" rw-s ") == std::string::npos; });
    EXPECT_FALSE(shared.empty());
    EXPECT_THAT(shared, Each(HasSubstr("/memfd:")));
  }
  launcher.signal(SIGKILL);
  for (const int pid : pids) {
    EXPECT_TRUE(eventually(
        [pid] { return detail::process_state(pid) == '\0' || detail::process_state(pid) == 'Z'; }));
  }
}

/// Ranks on hosts of their own, where they may also change their mounts and their host name.
class Hosts : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!network_.obstacle().empty()) GTEST_SKIP() << network_.obstacle();
  }

  void on_hosts(const std::vector<int>& hosts, const std::function<void()>& body) const {
    testing::run_ranks(static_cast<int>(hosts.size()), body,
                       {.environment = [&](int rank) { return network_.environment(hosts[rank]); }});
  }

  /// Whether the rank now has that name, and mounts that nothing outside sees.
  static bool become_container(const std::string& name) {
    return ::unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0 &&
           ::mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
           ::sethostname(name.data(), name.size()) == 0;
  }

  static void expect_world_on(std::string_view backend) {
    GroupCoordinator world = init({.device = Device::cpu()});
    EXPECT_EQ(world.cpu_group().backend_name(), backend);
    expect_working(world);
    std::vector large(1U << 20U, 1);
    world.all_reduce(large);
    EXPECT_EQ(large, std::vector(large.size(), world.size()));
  }

  const NetworkNamespaces& network() const { return network_; }

 private:
  NetworkNamespaces network_{2};
};

constexpr const char* no_containers =
    "this machine does not let a rank have mounts and a host name of its own";

TEST_F(Hosts, WhoseNamesResolveToLoopbackOrNotAtAllStillMeet) {
  for (const bool resolves : {true, false}) {
    on_hosts({0, 1, 1}, [&] {
      const std::string name = testing::rank() == 0 ? "node-a" : "node-b";
      const detail::Scratch folder;
      folder.write("hosts", (resolves ? "127.0.1.1 " + name + "\n" : "") +
                                (name == "node-a" ? "" : NetworkNamespaces::address(0) + " node-a\n"));
      if (!become_container(name) ||
          ::mount((folder.path() + "/hosts").c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr) != 0) {
        GTEST_SKIP() << no_containers;
      }
      ::setenv("MASTER_ADDR", "node-a", 1);
      expect_world_on("shm+tcp");
    });
  }
}

TEST_F(Hosts, AFullDevShmDoesNoHarm) {
  on_hosts({0, 0}, [] {
    if (!become_container("node") || ::mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64k") != 0) {
      GTEST_SKIP() << no_containers;
    }
    ASSERT_FALSE(std::ofstream("/dev/shm/filler") << std::string(1U << 20U, 'x') << std::flush);
    expect_world_on("shm");
  });
}

TEST_F(Hosts, ContainersWithOneNameAndNoSharedMemoryAreTwo) {
  for (const int second : {0, 1}) {
    on_hosts({0, second}, [] {
      if (!become_container("same") || ::unshare(CLONE_NEWIPC) != 0) GTEST_SKIP() << no_containers;
      expect_world_on("tcp");
      expect_error(ErrorCode::unavailable, "share no memory",
                   [] { init({.cpu_backend = BackendKind::shm}); });
    });
  }
}

TEST(Doctor, AloneDescribesTheMachineAndTheBackends) {
  Process doctor({"env", "CUDA_VISIBLE_DEVICES=", COLLECTIVES_PROGRAM, "doctor"});
  EXPECT_EQ(doctor.wait(), 0);
  EXPECT_EQ(doctor.err(), "");
  for (const char* line : {"rank 0 of 1\n", "CPU features ", "SIMD target +[A-Z]", "GPUs +none usable: [^\n]",
                           "NCCL +[^ \n]", "Libraries +collectives [0-9.]+, Gloo [0-9.]+, Highway [0-9]",
                           "Chosen +lo \\(127.0.0.1\\)", "auto +usable; shm for the CPU group", "shm +usable",
                           "tcp +usable", "gloo +usable", "nccl +unusable: [^\n]"}) {
    EXPECT_THAT(doctor.out(), ContainsRegex(line));
  }
}

TEST(Doctor, UnderALauncherChecksAllRanksAndPrintsOnce) {
  Process job({COLLECTIVES_PROGRAM, "run", "-n", "3", "--", COLLECTIVES_PROGRAM, "doctor"});
  EXPECT_EQ(job.wait(), 0) << job.err();
  const Words lines = sorted_lines(job.out());
  for (const char* line :
       {"ranks 0-2 of 3", "SIMD target", " shm +ok, all ranks reach", " gloo +ok, all ranks reach"}) {
    EXPECT_THAT(lines, ::testing::Contains(ContainsRegex(line)).Times(1));
  }
}

TEST(Doctor, FailsWhenTheEnvironmentAsksForAnUnusableBackend) {
  Process job({"env", "COLLECTIVES_CPU_BACKEND=shm", COLLECTIVES_PROGRAM, "run", "-n", "2", "--", "sh", "-c",
               R"(COLLECTIVES_HOST_ID=$RANK exec "$0" doctor)", COLLECTIVES_PROGRAM});
  EXPECT_EQ(job.wait(), 1);
  EXPECT_THAT(job.out(), ContainsRegex("shm +unusable: the shm backend needs all ranks on one host"));
  EXPECT_THAT(job.out(), ContainsRegex("tcp +ok"));
  EXPECT_THAT(job.err(), HasSubstr("COLLECTIVES_CPU_BACKEND asks for shm"));
}

TEST(Doctor, ExplainsBadInput) {
  for (const auto& [setting, text] :
       Variables{{"COLLECTIVES_CPU_BACKEND=mpi", "mpi"}, {"WORLD_SIZE=2", "RANK is not set"}}) {
    Process doctor({"env", setting, COLLECTIVES_PROGRAM, "doctor"});
    EXPECT_EQ(doctor.wait(), 2);
    EXPECT_THAT(doctor.err(), HasSubstr(text));
  }
}

class DoctorAcrossHosts : public Hosts {
 protected:
  /// Runs a rank on each host, and returns what rank 0 said.
  NetworkNamespaces::Outcome examine(const std::string& timeout) const {
    const auto run_rank = [&](int rank) {
      return network().run(rank, {"env", "RANK=" + std::to_string(rank), "WORLD_SIZE=2", "MASTER_PORT=29500",
                                  "MASTER_ADDR=" + NetworkNamespaces::address(0),
                                  "COLLECTIVES_TIMEOUT=" + timeout, COLLECTIVES_PROGRAM, "doctor"});
    };
    const std::jthread other(run_rank, 1);
    return run_rank(0);
  }
};

TEST_F(DoctorAcrossHosts, ShowsEachHostsInterface) {
  const auto [status, output] = examine("60");
  EXPECT_EQ(status, 0) << output;
  for (const int host : {0, 1}) {
    EXPECT_THAT(output, ContainsRegex("Chosen +eth0 \\(" + NetworkNamespaces::address(host)));
  }
  EXPECT_THAT(output, ContainsRegex("tcp +ok"));
}

TEST_F(DoctorAcrossHosts, FindsALinkThatDropsLargePackets) {
  if (const std::string why = network().obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  network().filter(1, "meta length > 1400 drop");
  const auto [status, output] = examine("2");
  EXPECT_EQ(status, 1) << output;
  EXPECT_THAT(output, HasSubstr("SIMD target"));
  EXPECT_THAT(output, ::testing::Not(ContainsRegex("tcp +ok")));
}

}  // namespace
}  // namespace collectives::test
