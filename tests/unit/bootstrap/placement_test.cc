// What a rank concludes from its launcher's variables and from the other ranks' identities.
#include <map>

#include "bootstrap/host.h"
#include "bootstrap/launcher_env.h"
#include "net/address.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using Variables = std::map<std::string, std::string>;

/// `base` with `changes` applied. An empty value unsets.
LaunchInfo launch_with(const Variables& base, Variables changes = {}) {
  changes.insert(base.begin(), base.end());
  return read_launch(
      [&](const char* name) { return changes[name].empty() ? std::nullopt : std::optional(changes[name]); });
}

std::string store_with(const Variables& base, const Variables& changes = {}) {
  return to_string(launch_with(base, changes).store);
}

void expect_refused(const Variables& base, const Variables& changes, const std::string& text) {
  expect_error(error_from([&] { launch_with(base, changes); }), ErrorCode::invalid_argument, text);
}

class Launchers : public testing::Test {
 protected:
  const Variables torchrun_{{"RANK", "3"},
                            {"WORLD_SIZE", "4"},
                            {"LOCAL_RANK", "1"},
                            {"MASTER_ADDR", "head"},
                            {"MASTER_PORT", "29500"}};
  const Variables open_mpi_{{"OMPI_COMM_WORLD_RANK", "1"},
                            {"OMPI_COMM_WORLD_SIZE", "2"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                            {"PMIX_NAMESPACE", "job@1"}};
  const Variables slurm_{{"SLURM_PROCID", "5"},   {"SLURM_STEP_NUM_TASKS", "8"},
                         {"SLURM_LOCALID", "2"},  {"SLURM_STEP_NODELIST", "gpu[01-04]"},
                         {"SLURM_JOB_ID", "900"}, {"SLURM_STEP_ID", "0"}};
};

TEST_F(Launchers, NoneMeansAWorldOfOne) {
  EXPECT_EQ(launch_with({}).size, 1);
  EXPECT_EQ(launch_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}).size, 1) << "a batch script";
}

TEST_F(Launchers, NameWhatIsMissingOrBad) {
  for (const std::string name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    expect_refused(torchrun_, {{name, ""}}, name + " is not set");
  }
  expect_refused({}, {{"MASTER_ADDR", "head"}}, "RANK is not set");
  expect_refused({}, {{"PMI_SIZE", "2"}}, "PMI_RANK is not set");
  expect_refused(slurm_, {{"SLURM_PROCID", ""}}, "SLURM_PROCID is not set");
  expect_refused(torchrun_, {{"RANK", "4"}}, "RANK is \"4\", but must be a whole number from 0 to 3");
  expect_refused(torchrun_, {{"WORLD_SIZE", "0"}}, "WORLD_SIZE is \"0\"");
  expect_refused(torchrun_, {{"MASTER_PORT", "65536"}}, "MASTER_PORT is \"65536\"");
}

TEST_F(Launchers, TheInnerOneSuppliesEveryValue) {
  const LaunchInfo launch = launch_with(slurm_, open_mpi_);
  EXPECT_EQ(launch.rank, 1);
  EXPECT_EQ(launch.size, 2);
  EXPECT_EQ(launch.local_rank, std::nullopt);
  EXPECT_EQ(launch_with(open_mpi_, torchrun_).rank, 3);
  EXPECT_EQ(launch_with(slurm_, {{"WORLD_SIZE", "8"}}).rank, 5);
}

TEST_F(Launchers, AWorldOfOneHidesNoLargerOne) {
  const Variables alone{{"RANK", "0"}, {"WORLD_SIZE", "1"}};
  EXPECT_EQ(launch_with(alone, {{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}}).size, 1);
  expect_refused(open_mpi_, alone, "OMPI_COMM_WORLD_SIZE is 2");
  expect_refused(slurm_, alone, "SLURM_STEP_NUM_TASKS is 8");
  expect_refused({{"PMI_RANK", "1"}, {"PMI_SIZE", "3"}}, alone, "PMI_SIZE is 3");
  expect_refused(slurm_, {{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}}, "two launchers");
}

TEST_F(Launchers, NameTheJobEvenWhenThePortIsGiven) {
  const auto job = [&](const Variables& base, Variables changes) {
    changes.insert({{"MASTER_ADDR", "head"}, {"MASTER_PORT", "7"}});
    return launch_with(base, changes).job;
  };
  EXPECT_NE(job(open_mpi_, {}), job(open_mpi_, {{"PMIX_NAMESPACE", "job@2"}}));
  EXPECT_EQ(job(open_mpi_, {}), job(open_mpi_, {{"PMIX_SERVER_TMPDIR", "/on/another/host"}}));
  EXPECT_NE(job(slurm_, {}), job(slurm_, {{"SLURM_JOB_ID", "901"}}));
  EXPECT_EQ(job(slurm_, {}), job(slurm_, {{"RANK", "0"}, {"WORLD_SIZE", "8"}}));
  EXPECT_EQ(job(slurm_, {{"RANK", "0"}, {"WORLD_SIZE", "16"}}), "") << "it may span several steps";
}

TEST_F(Launchers, DecideWhoHostsTheStore) {
  const auto host = [&](const Variables& changes) { return launch_with(torchrun_, changes).store_host; };
  EXPECT_EQ(host({}), StoreHost::rank_zero);
  EXPECT_EQ(host({{"TORCHELASTIC_USE_AGENT_STORE", "False"}}), StoreHost::rank_zero);
  EXPECT_EQ(host({{"TORCHELASTIC_USE_AGENT_STORE", "True"}, {"COLLECTIVES_LAUNCHER_STORE", "1234"}}),
            StoreHost::torchrun);
  EXPECT_EQ(host({{"TORCHELASTIC_USE_AGENT_STORE", "True"}, {"COLLECTIVES_LAUNCHER_STORE", "29500"}}),
            StoreHost::launcher);
}

TEST_F(Launchers, AOneHostJobUsesLoopback) {
  EXPECT_EQ(store_with(torchrun_, {{"LOCAL_WORLD_SIZE", "2"}}), "head:29500");
  EXPECT_EQ(store_with(torchrun_, {{"LOCAL_WORLD_SIZE", "4"}}), "localhost:29500");
  EXPECT_EQ(store_with(torchrun_, {{"MASTER_ADDR", "127.0.1.1"}}), "localhost:29500");
  EXPECT_FALSE(launch_with(torchrun_, {{"MASTER_ADDR", "localhost"}}).one_host)
      << "others may have a real one";
}

TEST_F(Launchers, MpiNeedsAnAddressOnlyAcrossHosts) {
  EXPECT_THAT(store_with(open_mpi_), testing::StartsWith("@collectives-store-"));
  EXPECT_NE(store_with(open_mpi_), store_with(open_mpi_, {{"PMIX_NAMESPACE", "job@2"}}));
  EXPECT_THAT(
      store_with({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}, {"PMI_PORT", "a:1"}}),
      testing::StartsWith("@"));
  expect_refused(open_mpi_, {{"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}}, "MASTER_ADDR is not set");
  EXPECT_EQ(
      store_with(open_mpi_,
                 {{"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}, {"MASTER_ADDR", "fd00::1"}, {"MASTER_PORT", "7"}}),
      "[fd00::1]:7");
}

TEST_F(Launchers, SlurmDerivesAnAddress) {
  EXPECT_THAT(store_with(slurm_), testing::MatchesRegex("gpu01:[23][0-9]{4}"));
  EXPECT_NE(store_with(slurm_), store_with(slurm_, {{"SLURM_STEP_ID", "1"}}));
  EXPECT_EQ(store_with(slurm_), store_with(slurm_, {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}}));
  EXPECT_EQ(store_with(slurm_, {{"MASTER_PORT", "7"}}), "gpu01:7");
  EXPECT_THAT(store_with(slurm_, {{"SLURM_STEP_NODELIST", "gpu01"}}), testing::StartsWith("@"));
}

TEST_F(Launchers, SlurmsFirstHost) {
  EXPECT_EQ(first_slurm_host("a-1,b"), "a-1");
  EXPECT_EQ(first_slurm_host("gpu-[007,9-11],cpu3"), "gpu-007");
  EXPECT_EQ(first_slurm_host("r[2-3]n[5]-ib"), "r2n5-ib");
  for (const char* bad : {"gpu[01", ",a"}) {
    expect_error(error_from([&] { first_slurm_host(bad); }), ErrorCode::invalid_argument, bad);
  }
}

TEST_F(Launchers, AnExplicitAddress) {
  EXPECT_EQ(to_string(launch_at(0, 2, "head:1").store), "head:1");
  EXPECT_EQ(launch_at(0, 2, "[::1]:1").store.host, "::1");
  for (const char* bad : {"head", ":1", "head:", "head:0", "head:x", "::1:5", "[::1]", "tcp://head:1"}) {
    expect_error(error_from([&] { launch_at(0, 2, bad); }), ErrorCode::invalid_argument, bad);
  }
  expect_error(error_from([] { launch_at(2, 2, "head:1"); }), ErrorCode::invalid_argument, "from 0 to 1");
}

TEST(Placement, ThisMachinesNameMeansLoopback) {
  const Fd listener = listen_tcp(loopback_address, 0);
  EXPECT_EQ(connect_host(host_name(), local_port(listener.get()), in_ample_time()).address, loopback_address);
}

TEST(Placement, AHostIdOnlyDividesWhatSharesANetwork) {
  Config config;
  config.host_id = "a";
  const Identity named = identify_self(config);
  EXPECT_EQ(named.network, identify_self({}).network);
  EXPECT_NE(named.host, identify_self({}).host);
}

TEST(Placement, TheHostNameDoesNotMakeAHost) {
  const std::vector<Identity> ranks{{.host_name = "same", .host = "y"},
                                    {.host_name = "same", .host = "x"},
                                    {.host_name = "other", .host = "y"}};
  EXPECT_THAT(number_hosts(ranks), ElementsAre(0, 1, 0));
}

TEST(Placement, CrowdingCountsTheUnionOfAMachinesMasks) {
  std::vector<Identity> ranks{{.machine = "a", .cores = "\x01"},
                              {.machine = "a", .cores = std::string("\x00\x01", 2)},
                              {.machine = "b", .cores = "\xff"}};
  EXPECT_FALSE(is_crowded(ranks, "a"));
  ranks.push_back(ranks[0]);
  EXPECT_TRUE(is_crowded(ranks, "a"));
  EXPECT_FALSE(is_crowded(ranks, "b"));
}

TEST(Placement, CrowdingCountsTheRanksUnderEachQuota) {
  const auto crowded = [](std::uint64_t second_group, std::int64_t parents_millicores) {
    const CpuQuota parent{9, parents_millicores};
    const std::vector<Identity> ranks{{.cores = "\xff", .quotas = {{1, 1000}, parent}},
                                      {.cores = "\xff", .quotas = {{second_group, 1000}, parent}}};
    return is_crowded(ranks, "");
  };
  EXPECT_FALSE(crowded(2, 2000));
  EXPECT_TRUE(crowded(1, 2000));
  EXPECT_TRUE(crowded(2, 1500));
}

}  // namespace
}  // namespace collectives::detail
