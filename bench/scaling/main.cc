// What a rank uses, and how soon it learns of a fault, among hundreds. bench/scale runs it.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <filesystem>
#include <numeric>
#include <thread>

#include "base/limits.h"
#include "job.h"

namespace collectives::bench {
namespace {

using namespace std::chrono_literals;

int entries_in(const char* folder) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(folder), {}));
}
int descriptors() { return entries_in("/proc/self/fd") - 1; }  // but for the one that lists them
int threads() { return entries_in("/proc/self/task"); }

void check_sum(Communicator& group, std::size_t bytes) {
  std::vector<float> data(bytes / sizeof(float), 1);
  group.all_reduce(data);
  if (std::ranges::count(data, static_cast<float>(group.size())) != std::ssize(data))
    throw std::runtime_error("an allreduce gave a wrong result");
}

/// As a mesh cuts a world: blocks of 2, 4, 8, ... neighbours, and then strides of those lengths.
std::vector<std::vector<int>> split_lists(int ranks, int number) {
  const int width = 2 << number / 2 % (static_cast<int>(std::bit_width(static_cast<unsigned>(ranks))) - 2);
  const bool is_strided = number % 2 == 1;
  std::vector<std::vector<int>> lists(
      static_cast<std::size_t>(is_strided ? width : (ranks + width - 1) / width));
  for (int rank = 0; rank < ranks; ++rank) lists[is_strided ? rank % width : rank / width].push_back(rank);
  return lists;
}

template <class Value>
Value quantile(std::span<const Findings> all, Value Findings::* field, double share) {
  std::vector<Value> values;
  for (const Findings& findings : all) values.push_back(findings.*field);
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(share * static_cast<double>(values.size() - 1))];
}

bool work(const JobShape& shape) {
  const auto all = run_job(shape, [](GroupCoordinator& world, Findings& findings) {
    const double start = steady_seconds();
    check_sum(world, 8);
    check_sum(world, 1 << 20);
    std::vector<GroupCoordinator> children;
    for (int number = 0; number < 20; ++number) {
      check_sum(children.emplace_back(*world.split_group(split_lists(world.size(), number))), 8);
      // Each group keeps the shared memory that it has used, and this machine holds that of every host.
      if (number % 7 == 0) check_sum(children.back(), 1 << 20);
    }
    findings.descriptors = descriptors();
    findings.private_mib =
        static_cast<double>(detail::read_labelled_number("/proc/self/status", "RssAnon:").value_or(0)) / 1024;
    findings.seconds = steady_seconds() - start;
    world.barrier();
  });
  const auto others = std::span(all).subspan(1);
  fmt::print(
      "init() took {:.1f} s, and {:.1f} ms of CPU in the median rank; allreduces and 20 splits {:.1f} s\n",
      quantile(all, &Findings::init_seconds, 1), quantile(all, &Findings::init_cpu_ms, 0.5),
      quantile(all, &Findings::seconds, 1));
  fmt::print(
      "descriptors: {} at most, and {} in the store's rank; private memory: {:.1f} MiB in the median rank\n",
      quantile(others, &Findings::descriptors, 1), all[0].descriptors,
      quantile(others, &Findings::private_mib, 0.5));
  return std::ranges::all_of(all, &Findings::finished);
}

bool many_groups(const JobShape& shape) {
  const auto all = run_job(shape, [](GroupCoordinator& world, Findings& findings) {
    std::vector<GroupCoordinator> groups;
    const auto add_group = [&] { check_sum(groups.emplace_back(*world.split_group({world.ranks()})), 8); };
    add_group();
    findings.descriptors_before = descriptors();
    findings.threads_before = threads();
    const double start = steady_seconds();
    while (groups.size() < 1000) add_group();
    findings.seconds = steady_seconds() - start;
    findings.descriptors = descriptors();
    findings.threads = threads();
    world.barrier();
  });
  const auto others = std::span(all).subspan(1);
  fmt::print("1 group: {} descriptors and {} threads at most; 1,000 groups: {} and {}, made in {:.1f} s\n",
             quantile(others, &Findings::descriptors_before, 1),
             quantile(others, &Findings::threads_before, 1), quantile(others, &Findings::descriptors, 1),
             quantile(others, &Findings::threads, 1), quantile(all, &Findings::seconds, 1));
  return std::ranges::all_of(all, &Findings::finished);
}

/// The victim goes while all ranks are in a loop of small allreduces. The survivors then shrink.
bool fault(JobShape shape, bool is_cut_off) {
  const int victim = shape.ranks / 3;
  if (is_cut_off) shape.separate_rank = victim;
  auto all = run_job(shape, [&](GroupCoordinator& world, Findings& findings) {
    try {
      for (int step = 0;; ++step) {
        if (step == 10 && world.rank() == victim) {
          if (is_cut_off) run_command(fmt::format("tc qdisc add dev {} root blackhole", victim_interface));
          findings.fault_time = steady_seconds();
          if (is_cut_off) std::this_thread::sleep_for(30s);
          std::raise(SIGKILL);
        }
        std::array<float, 2> data{};
        world.all_reduce(data, ReduceOp::sum, {.timeout = is_cut_off && step >= 10 ? 1s : 300s});
      }
    } catch (const Error& error) {
      findings.error_time = steady_seconds();
      findings.named_the_victim = error.culprits() == std::vector{victim};
      if (!findings.named_the_victim) throw;
    }
    // On two cores, ranks that recovered at once would delay those that have yet to hear.
    std::this_thread::sleep_for(3s);
    const double start = steady_seconds();
    GroupCoordinator survivors = world.shrink();
    check_sum(survivors, 8);
    findings.seconds = steady_seconds() - start;
    if (survivors.size() != world.size() - 1) throw std::runtime_error("shrink() lost a healthy rank");
  });
  const double fault_time = all[victim].fault_time;
  all.erase(all.begin() + victim);
  fmt::print(
      "{} of {} survivors named it{}: the first after {:.2f} s, the last after {:.2f} s; shrink() took "
      "{:.1f} s\n",
      std::ranges::count(all, true, &Findings::named_the_victim), all.size(),
      is_cut_off ? ", with a timeout of 1 s" : "", quantile(all, &Findings::error_time, 0) - fault_time,
      quantile(all, &Findings::error_time, 1) - fault_time, quantile(all, &Findings::seconds, 1));
  return std::ranges::all_of(all, &Findings::finished);
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives::bench;
  CLI::App app("Hundreds of ranks on one machine. It needs a network namespace of its own: see bench/scale.");
  std::string scenario;
  JobShape shape;
  app.add_option("scenario", scenario)->required()->check(CLI::IsMember({"work", "groups", "kill", "cut"}));
  app.add_option("--ranks", shape.ranks)->check(CLI::Range(8, 4096));
  app.add_option("--ranks-per-host", shape.ranks_per_host)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  fmt::print("== {}: {} ranks, {} to a host\n", scenario, shape.ranks, shape.ranks_per_host);
  if (std::fflush(stdout) != 0) return 1;
  try {
    if (scenario == "work"     ? work(shape)
        : scenario == "groups" ? many_groups(shape)
                               : fault(shape, scenario == "cut"))
      return 0;
    fmt::print(stderr, "Some ranks failed.\n");
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return 1;
}
