// The sweep's results, as nccl-tests' table and as JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <span>
#include <string_view>

#include "workload/case.h"

namespace collectives::bench {

struct Measurement {
  /// Of one call.
  double seconds = 0;
  int iterations = 0;
  /// Wrong elements, over all ranks. Unset if nothing was checked.
  std::optional<std::uint64_t> wrong{};
};

/// Seconds for one bare NCCL call, out of place.
struct BareTimes {
  double non_blocking = 0;
  double blocking = 0;
};

struct Row {
  Case call;
  Measurement out_of_place;
  std::optional<Measurement> in_place;
  std::optional<BareTimes> bare{};
};

std::uint64_t total_wrong(std::span<const Row> rows);

void print_heading(std::ostream& out, const Case& call, std::string_view backend);
void print_row(std::ostream& out, const Row& row);
void print_summary(std::ostream& out, std::span<const Row> rows);
void write_json(std::ostream& out, std::span<const Row> rows, std::string_view backend, int ranks);

}  // namespace collectives::bench
