// allreduce_bench's command line.
#pragma once

#include <collectives/types.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "workload/case.h"

namespace collectives::bench {

/// Whose time is reported. The values are those of nccl-tests' -a.
enum class Average { rank_0, mean, fastest, slowest };

struct Options {
  std::optional<int> ranks;
  std::optional<BackendKind> backend;
  std::optional<detail::Milliseconds> timeout;
  std::vector<Collective> collectives;
  std::vector<DataType> types;
  std::vector<ReduceOp> ops;
  std::vector<std::size_t> sizes;
  /// Unset: each rank in turn.
  std::optional<int> root;
  /// Unset: chosen for each size, to fill a fixed time.
  std::optional<int> iterations;
  std::optional<int> warmup_iterations;
  int checks = 1;
  Average average = Average::mean;
  std::string json_path;
  /// Also time bare NCCL calls.
  bool bare = false;
};

/// `arguments` leaves out the program's name. Returns nullopt after printing the help or the version, and
/// throws invalid_argument for wrong usage.
std::optional<Options> parse_options(std::vector<std::string> arguments);

/// Throws invalid_argument if the options do not suit a job of this size.
void check_rank_count(const Options& options, int ranks);

}  // namespace collectives::bench
