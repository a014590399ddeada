// allreduce_bench, run as a user runs it, and its sweep on memory that goes bad.
#include "sweep/sweep.h"

#include <collectives/init.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "launch/launch.h"

namespace collectives::bench {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<std::string>;

Words split(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

struct Outcome {
  int status;
  std::string output;

  /// One column of the table's rows.
  Words column(std::size_t index) const {
    Words cells;
    std::istringstream lines(output);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(' ')) cells.push_back(split(line).at(index));
    }
    return cells;
  }
};

/// With `launched_ranks`, as that many ranks of a launcher; otherwise as from a shell.
Outcome run_bench(const std::string& flags, std::optional<int> launched_ranks = {}) {
  detail::JobSpec spec{.command = split(flags),
                       .ranks = launched_ranks.value_or(1),
                       .bind = false,
                       .output = detail::OutputMode::capture};
  spec.command.insert(spec.command.begin(), ALLREDUCE_BENCH);
  if (!launched_ranks) {
    spec.environment = [](int) {
      detail::EnvironmentChanges changes;
      for (const char* name :
           {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
        changes[name] = std::nullopt;
      }
      return changes;
    };
  }
  const detail::RankResult first = detail::run_job(spec).ranks.front();
  return {first.signal == 0 ? first.exit_status : -1, first.output};
}

TEST(AllreduceBench, StartsItsOwnRanksAndPrintsTheColumnsOfNcclTests) {
  const Outcome outcome =
      run_bench("--minbytes 1K --maxbytes 16k --stepfactor 4 -w 1 -n 2 -g 1 -d half -o prod");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.column(0), ElementsAre("1024", "4096", "16384"));
  EXPECT_THAT(outcome.column(1), ElementsAre("512", "2048", "8192"));
  EXPECT_THAT(outcome.column(2), Each("half"));
  EXPECT_THAT(outcome.column(3), Each("prod"));
  EXPECT_THAT(outcome.column(4), Each("-1"));
  EXPECT_THAT(outcome.column(8), Each("0"));
  EXPECT_THAT(outcome.column(12), Each("0"));
  EXPECT_THAT(outcome.output, HasSubstr("backend shm"));
}

TEST(AllreduceBench, IsOneRankUnderALauncher) {
  EXPECT_THAT(run_bench("-e 8 -n 1", 3).output, HasSubstr("ranks 3,"));
  EXPECT_THAT(run_bench("-e 8 -n 1", 1).output, HasSubstr("ranks 1,"));
  const Outcome outcome = run_bench("--ranks 2", 1);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.output, HasSubstr("--ranks is 2, but the launcher started 1"));
}

TEST(AllreduceBench, ChecksEveryCollectiveOnEveryBackend) {
  for (const std::string backend : {"shm", "tcp"}) {
    const Outcome outcome =
        run_bench("--ranks 3 --collective all -r all -b 0 -e 60000 -i 30000 -n 1 -w 0 --backend " + backend);
    ASSERT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr("backend " + backend));
    // At three sizes, four collectives with three roots and five with none; and the barrier.
    EXPECT_EQ(outcome.column(8), Words(3 * (4 * 3 + 5) + 1, "0"));
  }
}

TEST(AllreduceBench, ChecksEveryTypeAndReduction) {
  const Outcome outcome = run_bench("--ranks 3 -d all -o all -b 4K -e 4K -n 1 -w 0");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_EQ(outcome.column(12), Words(6 * 8 + 6 * 5, "0"));
}

TEST(AllreduceBench, WritesJson) {
  const std::string path = testing::TempDir() + "allreduce_bench_" + std::to_string(getpid()) + ".json";
  const Outcome outcome = run_bench("--ranks 3 -b 1K -e 2K -n 5 -c 0 --json " + path);
  const auto json = nlohmann::json::parse(std::ifstream(path));
  std::filesystem::remove(path);
  EXPECT_THAT(outcome.column(8), ElementsAre("N/A", "N/A"));
  EXPECT_EQ(json["version"], 1);
  EXPECT_EQ(json["ranks"], 3);
  const auto& timing = json["results"].at(1)["in_place"];
  EXPECT_EQ(timing["iterations"], 5);
  EXPECT_TRUE(timing["wrong"].is_null());
  EXPECT_NEAR(timing["algbw"].get<double>() * timing["time_us"].get<double>(), 2.048, 1e-3);
  EXPECT_NEAR(timing["busbw"].get<double>() / timing["algbw"].get<double>(), 4.0 / 3, 1e-3);
}

TEST(AllreduceBench, FailsWhenItCannotWriteTheJson) {
  const Outcome outcome = run_bench("--ranks 1 --json /dev/null/results.json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("/dev/null/results.json"));
}

TEST(AllreduceBench, NamesTheValueOfWrongUsage) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"-b 8Q", R"(-b is "8Q")"},
      {"-e 99999999999G", R"(-e is "99999999999G")"},
      {"-b 2M -e 1M", "-b is 2M"},
      {"-f 1", R"(-f is "1")"},
      {"-i 1", "-i is 1"},
      {"-n 0", R"(-n is "0")"},
      {"--ranks 0", R"(--ranks is "0")"},
      {"--ranks 2 -r 2", "-r is 2"},
      {"--backend mpi", "auto, shm, gloo, nccl"},
      {"--collective copy", R"(--collective is "copy")"},
      {"-d fp4", "bfloat16"},
      {"-o bit_or", "integer type"},
      {"-g 8", "use --ranks"},
      {"--frobnicate", "--frobnicate"},
  };
  for (const auto& [flags, message] : cases) {
    const Outcome outcome = run_bench(flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

/// Flips one bit of each result of one size.
class FaultyPlatform final : public CpuPlatform {
 public:
  using CpuPlatform::CpuPlatform;

  double run(const Case& call, const Arguments& arguments, int times) override {
    const double seconds = CpuPlatform::run(call, arguments, times);
    if (call.size_bytes() == 16) static_cast<std::byte*>(arguments.out.data())[5] ^= std::byte{1};
    return seconds;
  }
};

TEST(AllreduceBench, FailsOnAWrongResult) {
  GroupCoordinator world = init({.device = Device::cpu()});
  FaultyPlatform platform(world);
  std::ostringstream out;
  const int status = run_sweep(parse_options(split("-e 32 -n 1")).value(), world, platform, "faulty", out);
  const Outcome outcome{status, out.str()};
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.column(8), ElementsAre("0", "1", "0"));
  EXPECT_THAT(outcome.column(12), ElementsAre("0", "1", "0"));
  EXPECT_THAT(outcome.output, HasSubstr("2 FAILED"));
}

}  // namespace
}  // namespace collectives::bench
