// Control groups, as folder trees.
#include "base/limits.h"

#include <gtest/gtest.h>

#include "support/scratch.h"

namespace collectives::detail {
namespace {

class Limits : public testing::Test {
 protected:
  void SetUp() override { put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }

  void put(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((tree_ / path).parent_path());
    tree_.write(path, text);
  }
  void use_version_2(const std::string& group) const {
    put("proc/self/cgroup", "0::" + group + "\n");
    put("proc/self/mountinfo",
        "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "30 22 0:26 / /sys/fs/cgroup rw shared:4 master:2 - cgroup2 cgroup2 rw,nsdelegate\n");
  }
  /// As Docker mounts it, beside a version 2 hierarchy without controllers.
  void use_version_1(const std::string& group) const {
    put("proc/self/cgroup", "5:cpuset:/\n4:memory:" + group + "\n2:cpu,cpuacct:" + group + "\n0::/\n");
    put("proc/self/mountinfo",
        "31 22 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "32 22 0:28 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "33 22 0:29 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "34 22 0:30 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  }

  const std::string& root() const { return tree_.path(); }
  std::vector<std::int64_t> millicores() const {
    std::vector<std::int64_t> all;
    for (const CpuQuota& quota : cpu_quotas(root())) all.push_back(quota.millicores);
    return all;
  }

 private:
  Scratch tree_;
};

using Amounts = std::vector<std::int64_t>;

TEST_F(Limits, AreTheMachinesWithoutAGroupOrWithoutALimit) {
  for (const bool has_group : {false, true}) {
    if (has_group) use_version_2("/job");
    put("sys/fs/cgroup/job/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/job/memory.max", "max\n");
    put("sys/fs/cgroup/job/memory.current", "5000\n");
    EXPECT_EQ(millicores(), Amounts());
    EXPECT_EQ(usable_cores(root()), count_cpus(affinity_mask()));
    EXPECT_EQ(available_memory(root()), 8000U * 1024);
  }
}

TEST_F(Limits, OfCpuIncludeThoseOfParents) {
  use_version_2("/pod/box/task");
  put("sys/fs/cgroup/pod/cpu.max", "25000 50000\n");
  put("sys/fs/cgroup/pod/box/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/pod/other/cpu.max", "250000 100000\n");
  EXPECT_EQ(millicores(), (Amounts{500, 2500}));
  EXPECT_EQ(usable_cores(root()), 1);

  const std::vector<CpuQuota> ours = cpu_quotas(root());
  use_version_2("/pod/other");
  const std::vector<CpuQuota> theirs = cpu_quotas(root());
  EXPECT_EQ(ours.at(1).cores(), 3);
  EXPECT_EQ(ours.at(0).group, theirs.at(0).group);
  EXPECT_NE(ours.at(1).group, theirs.at(1).group);
}

TEST_F(Limits, OfMemoryLeaveWhatIsNotInUseOrIsOnlyCache) {
  use_version_2("/pod/box");
  put("sys/fs/cgroup/pod/box/memory.max", "10000\n");
  put("sys/fs/cgroup/pod/box/memory.current", "9000\n");
  put("sys/fs/cgroup/pod/box/memory.stat", "anon 4000\nshmem 2000\ninactive_file 1000\nactive_file 2000\n");
  EXPECT_EQ(available_memory(root()), 4000U);
  put("sys/fs/cgroup/pod/memory.high", "20000\n");
  put("sys/fs/cgroup/pod/memory.current", "19500\n");
  EXPECT_EQ(available_memory(root()), 500U);
  put("sys/fs/cgroup/pod/memory.current", "20500\n");
  EXPECT_EQ(available_memory(root()), 0U);
}

TEST_F(Limits, OfVersion1AreFoundBelowAContainersMount) {
  use_version_1("/docker/a/task");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu,cpuacct/task/cpu.cfs_quota_us", "-1\n");
  put("sys/fs/cgroup/cpu,cpuacct/task/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(millicores(), Amounts{1000});

  put("sys/fs/cgroup/memory/task/memory.limit_in_bytes", "9000\n");
  put("sys/fs/cgroup/memory/task/memory.usage_in_bytes", "3000\n");
  EXPECT_EQ(available_memory(root()), 6000U);
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.stat",
      "inactive_file 1\nhierarchical_memory_limit 5000\ntotal_inactive_file 700\n");
  EXPECT_EQ(available_memory(root()), 1700U);
}

TEST_F(Limits, OfAGroupOutsideTheMountAreTheMounts) {
  put("sys/fs/cgroup/cpu.max", "100000 100000\n");
  put("sys/fs/other/cpu.max", "1000 100000\n");
  for (const char* group : {"/", "/../other"}) {
    use_version_2(group);
    EXPECT_EQ(millicores(), Amounts{1000}) << group;
  }
}

TEST_F(Limits, ThatMakeNoSenseAreNone) {
  use_version_2("/");
  for (const char* text : {"", "100000", "100000 0", "lots 100000"}) {
    put("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(millicores(), Amounts()) << text;
  }
}

TEST_F(Limits, IncludeTheLaunchersShare) {
  ::setenv(launcher_cores_variable, "1", 1);
  EXPECT_EQ(usable_cores(root()), 1);
  ::unsetenv(launcher_cores_variable);
}

}  // namespace
}  // namespace collectives::detail
