#include "sweep/report.h"

#include <fmt/core.h>

#include <string>

namespace collectives::bench {
namespace {

constexpr int json_version = 1;

/// In GB/s.
double algorithm_bandwidth(const Case& call, const Measurement& measurement) {
  return measurement.seconds > 0 ? static_cast<double>(call.size_bytes()) / measurement.seconds / 1e9 : 0;
}

double bus_bandwidth(const Case& call, const Measurement& measurement) {
  return algorithm_bandwidth(call, measurement) * bus_factor(call.collective, call.ranks);
}

/// The table spells names as nccl-tests does, for the scripts that read it.
std::string_view type_column(DataType type) {
  if (type == DataType::float16) return "half";
  if (type == DataType::float32) return "float";
  return type == DataType::float64 ? "double" : to_string(type);
}

std::string_view op_column(const Case& call) {
  if (!reduces(call.collective)) return "none";
  return call.op == ReduceOp::product ? "prod" : to_string(call.op);
}

std::string cells(std::string_view time, std::string_view algbw, std::string_view busbw,
                  std::string_view wrong) {
  return fmt::format(" {:>10} {:>7} {:>7} {:>6}", time, algbw, busbw, wrong);
}

std::string cells(const Case& call, const std::optional<Measurement>& measurement) {
  if (!measurement) return cells("N/A", "N/A", "N/A", "N/A");
  const auto number = [](double value) { return fmt::format("{:.2f}", value); };
  return cells(number(measurement->seconds * 1e6), number(algorithm_bandwidth(call, *measurement)),
               number(bus_bandwidth(call, *measurement)),
               measurement->wrong ? std::to_string(*measurement->wrong) : "N/A");
}

std::string to_json(const Case& call, const std::optional<Measurement>& measurement) {
  if (!measurement) return "null";
  return fmt::format(
      R"({{"time_us": {:.6g}, "algbw": {:.6g}, "busbw": {:.6g}, "iterations": {}, "wrong": {}}})",
      measurement->seconds * 1e6, algorithm_bandwidth(call, *measurement), bus_bandwidth(call, *measurement),
      measurement->iterations, measurement->wrong ? std::to_string(*measurement->wrong) : "null");
}

std::string to_json(const std::optional<BareTimes>& bare) {
  if (!bare) return "";
  return fmt::format(R"(, "bare_non_blocking_us": {:.6g}, "bare_blocking_us": {:.6g})",
                     bare->non_blocking * 1e6, bare->blocking * 1e6);
}

/// As comments, so that scripts which read the main table skip it.
void print_bare_times(std::ostream& out, std::span<const Row> rows) {
  out << fmt::format(
      "# Beside bare NCCL, out of place, in us. The overhead is ours less non-blocking.\n"
      "#{:>11} {:>9} {:>10} {:>13} {:>10} {:>10}\n",
      "size", "type", "ours", "non-blocking", "blocking", "overhead");
  for (const Row& row : rows) {
    if (!row.bare) continue;
    const double ours = row.out_of_place.seconds * 1e6;
    const double non_blocking = row.bare->non_blocking * 1e6;
    out << fmt::format("#{:>11} {:>9} {:>10.2f} {:>13.2f} {:>10.2f} {:>10.2f}\n", row.call.size_bytes(),
                       type_column(row.call.type), ours, non_blocking, row.bare->blocking * 1e6,
                       ours - non_blocking);
  }
  out << "#\n" << std::flush;
}

}  // namespace

std::uint64_t total_wrong(std::span<const Row> rows) {
  std::uint64_t wrong = 0;
  for (const Row& row : rows) {
    wrong += row.out_of_place.wrong.value_or(0) + (row.in_place ? row.in_place->wrong.value_or(0) : 0);
  }
  return wrong;
}

void print_heading(std::ostream& out, const Case& call, std::string_view backend) {
  const std::string names = cells("time", "algbw", "busbw", "#wrong");
  const std::string units = cells("(us)", "(GB/s)", "(GB/s)", "");
  out << fmt::format("# collectives {}: {}, ranks {}, backend {}\n#\n", version(), to_string(call.collective),
                     call.ranks, backend)
      << fmt::format("#{:52}{:^34}{:>23}\n", "", "out-of-place", "in-place")
      << fmt::format("#{:>11} {:>12} {:>9} {:>8} {:>5}{}{}\n", "size", "count", "type", "redop", "root",
                     names, names)
      << fmt::format("#{:>11} {:>12} {:24}{}{:.27}\n", "(B)", "(elements)", "", units, units);
}

void print_row(std::ostream& out, const Row& row) {
  const Case& call = row.call;
  out << fmt::format("{:>12} {:>12} {:>9} {:>8} {:>5}{}{}\n", call.size_bytes(), call.count,
                     type_column(call.type), op_column(call), is_rooted(call.collective) ? call.root : -1,
                     cells(call, row.out_of_place), cells(call, row.in_place))
      << std::flush;
}

void print_summary(std::ostream& out, std::span<const Row> rows) {
  double sum = 0;
  int count = 0;
  for (const Row& row : rows) {
    sum += bus_bandwidth(row.call, row.out_of_place) +
           (row.in_place ? bus_bandwidth(row.call, *row.in_place) : 0);
    count += row.in_place ? 2 : 1;
  }
  const std::uint64_t wrong = total_wrong(rows);
  const bool checked = rows.front().out_of_place.wrong.has_value();
  out << fmt::format("# Out of bounds values : {}\n# Avg bus bandwidth    : {:.4f}\n#\n",
                     checked ? fmt::format("{} {}", wrong, wrong == 0 ? "OK" : "FAILED") : "not checked",
                     sum / count)
      << std::flush;
  if (rows.back().bare) print_bare_times(out, rows);
}

void write_json(std::ostream& out, std::span<const Row> rows, std::string_view backend, int ranks) {
  out << fmt::format(R"({{"version": {}, "library": "{}", "backend": "{}", "ranks": {}, "results": [)",
                     json_version, version(), backend, ranks);
  for (const Row& row : rows) {
    const Case& call = row.call;
    out << (&row == rows.data() ? "\n" : ",\n")
        << fmt::format(
               R"(  {{"collective": "{}", "size": {}, "count": {}, "type": "{}", "op": {}, "root": {}, )"
               R"("out_of_place": {}, "in_place": {}{}}})",
               to_string(call.collective), call.size_bytes(), call.count, to_string(call.type),
               reduces(call.collective) ? fmt::format(R"("{}")", to_string(call.op)) : "null",
               is_rooted(call.collective) ? std::to_string(call.root) : "null",
               to_json(call, row.out_of_place), to_json(call, row.in_place), to_json(row.bare));
  }
  out << "\n]}\n" << std::flush;
}

}  // namespace collectives::bench
