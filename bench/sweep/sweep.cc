#include "sweep/sweep.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <vector>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "sweep/report.h"
#include "workload/pattern.h"

namespace collectives::bench {
namespace {

/// For each size and placement, when -n is not given. The default sweep has 48 of them.
constexpr double target_seconds = 0.2;

std::vector<Case> list_cases(const Options& options, Collective collective, int ranks) {
  Case call{.collective = collective, .ranks = ranks};
  if (collective == Collective::barrier) return {call};

  std::vector<int> roots{options.root.value_or(0)};
  while (is_rooted(collective) && !options.root && std::ssize(roots) < ranks)
    roots.push_back(roots.back() + 1);
  std::vector<Case> cases;
  for (const DataType type : options.types) {
    for (const ReduceOp op : reduces(collective) ? options.ops : std::vector{ReduceOp::sum}) {
      if (detail::is_bitwise(op) && detail::is_floating(type)) continue;
      for (const int root : roots) {
        call = {.collective = collective, .type = type, .op = op, .root = root, .ranks = ranks};
        for (const std::size_t size : options.sizes) {
          call.fit(size);
          cases.push_back(call);
        }
      }
    }
  }
  return cases;
}

class Sweep {
 public:
  Sweep(const Options& options, Communicator& control, Platform& platform)
      : options_(options),
        control_(control),
        platform_(platform),
        first_(platform.allocate(options.sizes.back())),
        second_(platform.allocate(options.sizes.back())),
        host_(allocate_host(options.sizes.back())) {}

  Row measure_row(Case call) {
    call.rounds_every_step = platform_.device().is_cuda();
    Row row{.call = call, .out_of_place = measure(call), .in_place = std::nullopt};
    // NCCL has no barrier, and does nothing for an empty call.
    if (options_.bare && call.count != 0) {
      row.bare = {time_bare(call, Caller::bare_non_blocking, row.out_of_place.iterations),
                  time_bare(call, Caller::bare_blocking, row.out_of_place.iterations)};
    }
    call.in_place = true;
    if (has_in_place_form(call.collective)) row.in_place = measure(call);
    return row;
  }

 private:
  Measurement measure(const Case& call) {
    const Arguments arguments = place(call, control_.rank(), first_.get(), second_.get(), platform_.device());
    prepare(call, arguments);
    Measurement result;
    result.iterations = options_.iterations ? *options_.iterations : choose_iterations(call, arguments);
    platform_.run(call, arguments, options_.warmup_iterations.value_or(1 + result.iterations / 10));
    result.seconds = time(call, arguments, result.iterations, options_.average) / result.iterations;
    if (options_.checks > 0) result.wrong = check(call, arguments);
    return result;
  }

  double time_bare(const Case& call, Caller caller, int iterations) {
    const Arguments arguments = place(call, control_.rank(), first_.get(), second_.get(), platform_.device());
    platform_.choose(caller);
    platform_.run(call, arguments, options_.warmup_iterations.value_or(1 + iterations / 10));
    const double seconds = time(call, arguments, iterations, options_.average) / iterations;
    platform_.choose(Caller::library);
    return seconds;
  }

  /// The input goes last, because it may lie inside the output.
  void prepare(const Case& call, const Arguments& arguments) {
    std::fill_n(host_.get(), arguments.out.size_bytes(), poison);
    platform_.copy(arguments.out.data(), host_.get(), arguments.out.size_bytes());
    repeat(input_tile(call, control_.rank()), {host_.get(), arguments.in.size_bytes()});
    platform_.copy(arguments.in.data(), host_.get(), arguments.in.size_bytes());
  }

  /// All ranks get the same value.
  double time(const Case& call, const Arguments& arguments, int times, Average average) {
    control_.barrier();
    const std::array mine{platform_.run(call, arguments, times)};
    std::vector<double> all(control_.size());
    control_.all_gather(mine, all);
    if (average == Average::rank_0) return all.front();
    if (average == Average::mean) return std::accumulate(all.begin(), all.end(), 0.0) / control_.size();
    return average == Average::fastest ? std::ranges::min(all) : std::ranges::max(all);
  }

  int choose_iterations(const Case& call, const Arguments& arguments) {
    for (int times = 1;; times *= 4) {
      const double seconds = time(call, arguments, times, Average::slowest);
      if (seconds > target_seconds / 20)
        return std::max(3, static_cast<int>(times * target_seconds / seconds));
      if (times > 1'000'000) return times;
    }
  }

  std::uint64_t check(const Case& call, const Arguments& arguments) {
    std::array<std::uint64_t, 1> wrong{};
    for (int i = 0; i < options_.checks; ++i) {
      prepare(call, arguments);
      platform_.run(call, arguments, 1);
      platform_.copy(host_.get(), arguments.out.data(), arguments.out.size_bytes());
      wrong[0] += count_wrong(call, control_.rank(), {host_.get(), arguments.out.size_bytes()});
    }
    // Not an all_reduce, which may be the very thing that is broken.
    std::vector<std::uint64_t> all(control_.size());
    control_.all_gather(wrong, all);
    return std::accumulate(all.begin(), all.end(), std::uint64_t{0});
  }

  const Options& options_;
  Communicator& control_;
  Platform& platform_;
  std::shared_ptr<std::byte> first_;
  std::shared_ptr<std::byte> second_;
  std::shared_ptr<std::byte> host_;
};

}  // namespace

int run_sweep(const Options& options, Communicator& control, Platform& platform, std::string_view backend,
              std::ostream& out) {
  const bool reports = control.rank() == 0;
  std::ofstream json;
  if (reports && !options.json_path.empty()) {
    json.open(options.json_path);
    if (!json) detail::throw_errno("write " + detail::quote(options.json_path));
  }

  Sweep sweep(options, control, platform);
  std::vector<Row> rows;
  for (const Collective collective : options.collectives) {
    const std::vector<Case> cases = list_cases(options, collective, control.size());
    if (reports) print_heading(out, cases.front(), backend);
    for (const Case& call : cases) {
      rows.push_back(sweep.measure_row(call));
      if (reports) print_row(out, rows.back());
    }
    if (reports) print_summary(out, std::span(rows).last(cases.size()));
  }

  if (json.is_open()) {
    write_json(json, rows, backend, control.size());
    if (!json) detail::throw_errno("write " + detail::quote(options.json_path));
  }
  // A launcher stops the job when one rank fails, which must not cut the report short.
  control.barrier();
  return total_wrong(rows) == 0 ? 0 : 1;
}

}  // namespace collectives::bench
