// bench/compare's measurements of this library alone: compare_probe memory BYTES | overlap BYTES | startup |
// split. Rank 0 prints one JSON object, whose keys are the headings of the table's columns.
#include <collectives/init.h>
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <thread>

#include "base/clock.h"
#include "base/config.h"
#include "base/errors.h"
#include "base/text.h"

namespace collectives::bench {
namespace {

using detail::Clock;
using Figures = std::vector<std::pair<std::string, double>>;

GroupCoordinator join() { return init({.device = Device::cpu()}); }

/// The ranks of one host read the same clock.
double now() { return std::chrono::duration<double>(Clock::now().time_since_epoch()).count(); }

double largest(Communicator& group, double value) {
  group.all_reduce(std::span(&value, 1), ReduceOp::max);
  return value;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The median, over several runs, of the slowest rank's seconds.
double typical_time(Communicator& group, const std::function<void()>& body) {
  std::vector<double> seconds(9);
  for (double& taken : seconds) {
    group.barrier();
    const double start = now();
    body();
    taken = largest(group, now() - start);
  }
  return median(seconds);
}

void check_sum(Communicator& group, std::vector<float>& ones) {
  group.all_reduce(ones);
  if (std::ranges::count(ones, static_cast<float>(group.size())) != std::ssize(ones)) {
    throw std::runtime_error("all_reduce gave a wrong result");
  }
}

double status_mebibytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size())) / 1024;
  }
  detail::throw_error(ErrorCode::system, "/proc/self/status has no {}", field);
}

Figures memory(std::size_t bytes) {
  std::vector<float> data(bytes / sizeof(float), 1);
  const double before = status_mebibytes("VmRSS:");
  GroupCoordinator world = join();
  check_sum(world, data);
  return {{"extra peak memory per rank (MiB)", largest(world, status_mebibytes("VmHWM:") - before)}};
}

Figures startup() {
  std::vector<float> data(2, 1);
  const double entered = now();
  GroupCoordinator world = join();
  check_sum(world, data);
  const double done = largest(world, now());
  return {{"from the first rank's start (ms)", 1e3 * (done + largest(world, -entered))},
          {"from the last rank's start (ms)", 1e3 * (done - largest(world, entered))}};
}

Figures split() {
  GroupCoordinator world = join();
  std::vector<std::vector<int>> halves(2);
  for (int rank = 0; rank < world.size(); ++rank) halves[rank % 2].push_back(rank);
  std::vector<GroupCoordinator> children;  // kept, so that their destruction is not timed
  const double seconds = typical_time(world, [&] {
    children.push_back(world.split_group(halves).value());
    children.back().barrier();
  });
  return {{"split_group and a first barrier (ms)", 1e3 * seconds}};
}

/// A fixed amount of arithmetic, not of time, so that it takes longer when it has to share its core.
void compute(std::size_t steps) {
  volatile double value = 1;
  for (std::size_t i = 0; i < steps; ++i) value = value * 0.5 + 1;
}

Figures overlap(std::size_t bytes) {
  GroupCoordinator world = join();
  std::vector<float> data(bytes / sizeof(float));
  const auto reduce = [&] { world.all_reduce(data); };
  const double alone = typical_time(world, reduce);

  // The other work lasts twice as long as the allreduce, which leaves room to hide all of it.
  const auto hidden_percent = [&](const std::function<void()>& other_work) {
    const double other = typical_time(world, other_work);
    const double both = typical_time(world, [&] {
      Work work = world.async(reduce);
      other_work();
      work.wait();
    });
    return 100 * (alone + other - both) / alone;
  };
  constexpr std::size_t sample_steps = 1'000'000;
  const auto steps =
      static_cast<std::size_t>(2 * alone * sample_steps / typical_time(world, [] { compute(sample_steps); }));
  const double behind_compute = hidden_percent([&] { compute(steps); });
  const double behind_wait =
      hidden_percent([&] { std::this_thread::sleep_for(std::chrono::duration<double>(2 * alone)); });

  std::vector<double> submit;
  const double waited = typical_time(world, [&] {
    const double start = now();
    Work work = world.async(reduce);
    submit.push_back(now() - start);
    work.wait();
  });
  return {{"blocking (µs)", 1e6 * alone},
          {"async and wait (µs)", 1e6 * waited},
          {"submit (µs)", 1e6 * largest(world, median(submit))},
          {"hidden behind arithmetic (%)", behind_compute},
          {"hidden behind a sleep (%)", behind_wait}};
}

Figures run_probe(std::span<char*> arguments) {
  const auto bytes = [&] {
    return static_cast<std::size_t>(
        detail::parse_in_range("the size", arguments.back(), 4, std::int64_t{1} << 40));
  };
  constexpr auto names = std::to_array<std::string_view>({"memory", "overlap", "startup", "split"});
  const std::string_view name = names.at(detail::parse_choice("the probe", arguments.front(), names));
  if (name == "memory") return memory(bytes());
  if (name == "overlap") return overlap(bytes());
  return name == "startup" ? startup() : split();
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  if (argc < 2) {
    fmt::print(stderr, "{} is run by bench/compare\n", argv[0]);
    return 2;
  }
  try {
    std::vector<std::string> members;
    for (const auto& [name, value] : collectives::bench::run_probe({argv + 1, argv + argc})) {
      members.push_back(fmt::format(R"("{}": {:.5g})", name, value));
    }
    if (collectives::detail::environment_variable("RANK").value_or("0") == "0") {
      fmt::print("{{{}}}\n", fmt::join(members, ", "));
    }
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", argv[0], error.what());
    return 1;
  }
}
