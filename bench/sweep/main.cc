// allreduce_bench: one rank under a launcher, and otherwise its own launcher.
#include <collectives/init.h>
#include <fmt/core.h>

#include <algorithm>
#include <iostream>

#include "base/limits.h"
#include "bootstrap/launcher_env.h"
#include "cuda/runtime.h"
#include "launch/cores.h"
#include "launch/launch.h"
#include "sweep/gpu_platform.h"
#include "sweep/sweep.h"

namespace collectives::bench {
namespace {

constexpr int wrong_usage = 2;

void say(std::string_view message) { fmt::print(stderr, "allreduce_bench: {}\n", message); }

/// The size of the job that a launcher made this process a rank of, even a job of one.
std::optional<int> launched_size() {
  bool launched = false;
  const detail::LaunchInfo launch = detail::read_launch([&](const char* name) {
    auto value = detail::environment_variable(name);
    launched = launched || value;
    return value;
  });
  return launched ? std::optional(launch.size) : std::nullopt;
}

int default_ranks(const Options& options) {
  if (options.backend == BackendKind::nccl) return std::max(detail::load_cuda().device_count, 1);
  return std::clamp(std::min(static_cast<int>(detail::allowed_cores().size()), detail::usable_cores()), 2, 8);
}

int start_ranks(int ranks, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), detail::this_program());
  const detail::JobResult job = detail::run_job(
      {.command = std::move(arguments), .ranks = ranks, .forward_signals = true, .notify = say});
  if (!job.succeeded()) say(job.failure);
  return job.succeeded() ? 0 : 1;
}

int run_rank(const Options& options) {
  const bool on_device = options.backend == BackendKind::nccl;
  GroupOptions group_options{.timeout = options.timeout};
  (on_device ? group_options.device_backend : group_options.cpu_backend) = options.backend;
  if (!on_device) group_options.device = Device::cpu();

  GroupCoordinator world = init(group_options);
  const ProcessGroup& group = on_device ? world.device_group() : world.cpu_group();
  const std::unique_ptr<Platform> platform =
      on_device ? make_gpu_platform(world, options.bare) : std::make_unique<CpuPlatform>(group);
  return run_sweep(options, world.cpu_group(), *platform, group.backend_name(), std::cout);
}

int run(const std::vector<std::string>& arguments) {
  int status_of_error = wrong_usage;
  try {
    const std::optional<Options> options = parse_options(arguments);
    if (!options) return 0;
    const std::optional<int> launched = launched_size();
    const int ranks = launched ? *launched : options->ranks.value_or(default_ranks(*options));
    check_rank_count(*options, ranks);

    status_of_error = 1;
    return launched ? run_rank(*options) : start_ranks(ranks, arguments);
  } catch (const std::bad_alloc&) {
    say("out of memory: each rank needs three buffers of the largest size, so lower -e");
    return 1;
  } catch (const std::exception& error) {
    say(error.what());
    return status_of_error;
  }
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) { return collectives::bench::run({argv + 1, argv + argc}); }
