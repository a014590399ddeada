// A job of forked ranks, in the network namespace that bench/scale has made for it.
#pragma once

#include <collectives/collectives.h>

#include <functional>
#include <vector>

namespace collectives::bench {

/// What a rank measured. A scenario fills in what it needs.
struct Findings {
  bool finished = false;
  double init_cpu_ms = 0;
  double init_seconds = 0;
  double seconds = 0;
  int descriptors = 0;
  int threads = 0;
  int descriptors_before = 0;
  int threads_before = 0;
  double private_mib = 0;
  /// On the machine's steady clock.
  double fault_time = 0;
  double error_time = 0;
  bool named_the_victim = false;
};

struct JobShape {
  int ranks = 64;
  int ranks_per_host = 1;
  /// If not negative, this rank gets a namespace of its own, behind the interface `victim_interface`.
  int separate_rank = -1;
};

inline constexpr const char* victim_interface = "victim0";

double steady_seconds();
/// Throws if the command fails.
void run_command(const std::string& command);
/// Returns each rank's findings, once all have ended.
std::vector<Findings> run_job(const JobShape& shape,
                              const std::function<void(GroupCoordinator&, Findings&)>& body);

}  // namespace collectives::bench
