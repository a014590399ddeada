// Ranks in a container whose CPU quota is one core.
#include <collectives/compute.h>
#include <collectives/testing.h>
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mount.h>

#include "base/config.h"
#include "bootstrap/join.h"
#include "launch/cores.h"
#include "launch/process.h"

namespace collectives::detail {
namespace {

/// The ranks see a folder of the test's in place of the machine's control groups.
void under_quota(int ranks, const std::function<void()>& body) {
  if (share_cores(allowed_cores(), 2).empty()) GTEST_SKIP() << "needs two CPUs";
  const Scratch groups;
  groups.write("cpu.max", "100000 100000\n");
  for (const std::string version_1 : {"cpu", "cpu,cpuacct"}) {
    std::filesystem::create_directory(groups / version_1);
    groups.write(version_1 + "/cpu.cfs_quota_us", "100000\n");
    groups.write(version_1 + "/cpu.cfs_period_us", "100000\n");
  }
  const auto as_rank = [&] {
    if (::unshare(CLONE_NEWNS) != 0 || ::mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount(environment_variable("CGROUPS")->c_str(), "/sys/fs/cgroup", nullptr, MS_BIND, nullptr) != 0) {
      GTEST_SKIP() << "this machine does not let a rank have mounts of its own";
    }
    body();
  };
  testing::run_ranks(ranks, as_rank, {.environment = [&](int) {
                       return std::map<std::string, std::string>{{"CGROUPS", groups.path()}};
                     }});
}

TEST(CpuQuota, LimitsTheThreadsOfADevice) {
  under_quota(1, [] {
    EXPECT_THAT(compute::ComputeDevice(Device::cpu()).description(), ::testing::HasSubstr(" 1 thread)"));
  });
}

TEST(CpuQuota, KeepsRanksThatOutnumberItFromSpinning) {
  under_quota(2, [] { EXPECT_TRUE(join_from_environment({Config::from_environment(), {}, {}}).crowded); });
}

TEST(CpuQuota, IsDividedAmongTheRanksThatTheLauncherBinds) {
  under_quota(1, [] {
    Process job(
        {COLLECTIVES_PROGRAM, "run", "-n", "2", "--", "sh", "-c", "echo $COLLECTIVES_LAUNCHER_CORES"});
    EXPECT_EQ(job.wait(), 0);
    EXPECT_EQ(job.out(), "1\n1\n");
  });
}

}  // namespace
}  // namespace collectives::detail
