#include "job.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "base/errors.h"
#include "base/memory.h"
#include "base/text.h"

namespace collectives::bench {
namespace {

constexpr const char* store_address = "10.0.0.1";

double seconds_on(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void move_to_own_namespace() {
  if (::unshare(CLONE_NEWNET) != 0) detail::throw_errno("make a network namespace");
  run_command(
      fmt::format("ip link set lo up && ip link add {0} type veth peer name others0 netns {1} && "
                  "ip address add 10.0.0.2/24 dev {0} && ip link set {0} up && "
                  "nsenter --net --target {1} sh -c 'ip link set others0 master bridge0 up'",
                  victim_interface, ::getppid()));
}

void run_rank(const JobShape& shape, int rank, const std::function<void(GroupCoordinator&, Findings&)>& body,
              Findings& findings) {
  if (rank == shape.separate_rank) move_to_own_namespace();
  ::setenv("COLLECTIVES_HOST_ID", std::to_string(rank / shape.ranks_per_host).c_str(), 1);
  const double cpu_start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  const double start = steady_seconds();
  GroupCoordinator world =
      init(rank, shape.ranks, fmt::format("{}:29500", store_address), {.device = Device::cpu()});
  findings.init_cpu_ms = 1e3 * (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu_start);
  findings.init_seconds = steady_seconds() - start;
  body(world, findings);
  findings.finished = true;
}

}  // namespace

double steady_seconds() { return seconds_on(CLOCK_MONOTONIC); }

void run_command(const std::string& command) {
  if (std::system(command.c_str()) != 0) detail::throw_error(ErrorCode::system, "this failed: {}", command);
}

std::vector<Findings> run_job(const JobShape& shape,
                              const std::function<void(GroupCoordinator&, Findings&)>& body) {
  run_command(
      fmt::format("ip link set lo up && ip link add bridge0 type bridge && ip address add {}/24 dev bridge0 "
                  "&& ip link set bridge0 up",
                  store_address));
  ::setenv("COLLECTIVES_TOKEN", detail::random_hex(16).c_str(), 1);
  const auto ranks = static_cast<std::size_t>(shape.ranks);
  const std::size_t bytes = ranks * sizeof(Findings);
  const detail::Mapping shared(detail::make_memory_file(bytes), bytes, detail::Mapping::Use::by_caller);
  const std::span findings(reinterpret_cast<Findings*>(shared.data()), ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const pid_t child = ::fork();
    if (child < 0) detail::throw_errno("start a rank");
    if (child != 0) continue;
    try {
      run_rank(shape, rank, body, findings[rank]);
    } catch (const std::exception& error) {
      fmt::print(stderr, "rank {}: {}\n", rank, error.what());
    }
    std::_Exit(0);
  }
  while (::wait(nullptr) > 0) {
  }
  return {findings.begin(), findings.end()};
}

}  // namespace collectives::bench
