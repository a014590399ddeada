#include "contenders/loop.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <sstream>

#include "base/clock.h"
#include "base/config.h"
#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "workload/pattern.h"

namespace collectives::bench {
namespace {

using detail::Clock;

constexpr int batches = 7;
/// For calls so long that one overfills a batch.
constexpr int long_call_batches = 3;
constexpr int most_single_calls = 1000;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// /proc/net/dev, unlike /sys, always describes the process's own network namespace.
double bytes_through(const std::string& interface) {
  std::ifstream table("/proc/net/dev");
  for (std::string line; std::getline(table, line);) {
    std::ranges::replace(line, ':', ' ');
    std::istringstream fields(line);
    std::string name;
    std::array<double, 9> counters{};
    fields >> name;
    for (double& counter : counters) fields >> counter;
    if (name == interface) return counters.front() + counters.back();
  }
  detail::throw_invalid("there is no network interface {}", detail::quote(interface));
}

class Loop {
 public:
  Loop(Contender& contender, const Trial& trial)
      : contender_(contender),
        trial_(trial),
        first_(contender.allocate(trial.call.in_place ? 0 : trial.call.size_bytes())),
        second_(contender.allocate(trial.call.size_bytes())),
        arguments_(place(trial.call, contender.rank(), first_.get(), second_.get())),
        tile_(input_tile(trial.call, contender.rank())),
        // A root that runs ahead of the other ranks would pipeline its calls and hide their latency.
        one_at_a_time_(trial.rewrite || is_rooted(trial.call.collective)) {}

  Timings run() {
    check();
    int calls = 1;
    // The search for a batch's length is the warm-up too. It counts the untimed work between calls, and
    // takes the better of two tries, because one stall would leave the batches too short.
    const auto try_batch = [&] { return slowest_time([&] { batch_mean(calls); }); };
    double seconds = 0;
    while ((seconds = std::min(try_batch(), try_batch())) < trial_.batch_seconds) calls *= 2;

    Timings timings;
    const int count = calls == 1 && seconds > 2 * trial_.batch_seconds ? long_call_batches : batches;
    for (int i = 0; i <= count; ++i) {
      if (trial_.meter != nullptr) timings.distances.push_back(trial_.meter->measure());
      if (i < count) timings.batch_means.push_back(batch_mean(calls));
    }
    timings.single_calls =
        calls == 1 ? timings.batch_means : single_calls(std::min(3 * calls, most_single_calls));
    if (!trial_.interface.empty())
      timings.interface_bytes = std::max(traffic(calls) - traffic(0), 0.0) / calls;
    return timings;
  }

 private:
  void call() { contender_.run(trial_.call, arguments_); }

  void check() {
    std::ranges::fill(bytes_of(arguments_.out), poison);
    repeat(tile_, bytes_of(arguments_.in));
    contender_.barrier();
    call();
    const std::size_t mine = count_wrong(trial_.call, contender_.rank(), bytes_of(arguments_.out));
    std::array wrong{static_cast<double>(mine)};
    contender_.maximum(wrong);
    if (mine > 0 || wrong[0] > 0) {
      throw std::runtime_error(fmt::format("{} of {} bytes gave a wrong result",
                                           to_string(trial_.call.collective), trial_.call.size_bytes()));
    }
  }

  template <class Body>
  double slowest_time(const Body& body) {
    contender_.barrier();
    const auto start = Clock::now();
    body();
    std::array seconds{seconds_since(start)};
    contender_.maximum(seconds);
    return seconds[0];
  }

  double batch_mean(int calls) {
    if (one_at_a_time_) {
      const std::vector<double> seconds = single_calls(calls);
      return std::accumulate(seconds.begin(), seconds.end(), 0.0) / calls;
    }
    const auto batch = [&] {
      for (int i = 0; i < calls; ++i) call();
    };
    return slowest_time(batch) / calls;
  }

  std::vector<double> single_calls(int calls) {
    std::vector<double> seconds(calls);
    if (!one_at_a_time_) contender_.barrier();
    for (double& taken : seconds) {
      if (trial_.rewrite) {
        contender_.barrier();  // a limit may still be reading this rank's input
        repeat(tile_, bytes_of(arguments_.in));
      }
      if (one_at_a_time_) contender_.barrier();
      const auto start = Clock::now();
      call();
      taken = seconds_since(start);
    }
    contender_.maximum(seconds);
    return seconds;
  }

  /// The barriers keep other calls' traffic out. Their own is what traffic(0) finds.
  double traffic(int calls) {
    contender_.barrier();
    const double before = bytes_through(trial_.interface);
    contender_.barrier();
    for (int i = 0; i < calls; ++i) call();
    contender_.barrier();
    const double after = bytes_through(trial_.interface);
    contender_.barrier();
    return after - before;
  }

  Contender& contender_;
  const Trial& trial_;
  std::shared_ptr<std::byte> first_;
  std::shared_ptr<std::byte> second_;
  Arguments arguments_;
  std::vector<std::byte> tile_;
  bool one_at_a_time_;
};

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> fields;
  std::istringstream stream(text);
  for (std::string field; std::getline(stream, field, ',');) fields.push_back(field);
  return fields;
}

Trial parse_trial(const std::string& text, int ranks) {
  const std::vector<std::string> fields = split_at_commas(text);
  if (fields.size() != 5) {
    detail::throw_invalid("a case is {}, but must be collective,type,bytes,in_place,rewrite",
                          detail::quote(text));
  }
  Case call{
      .collective =
          static_cast<Collective>(detail::parse_choice("the collective", fields[0], collective_names)),
      .type = static_cast<DataType>(detail::parse_choice("the type", fields[1], detail::data_type_names)),
      .ranks = ranks,
      .in_place = fields[3] == "1"};
  call.fit(detail::parse_in_range("the size", fields[2], 0, std::int64_t{1} << 32));
  return {.call = call, .rewrite = fields[4] == "1"};
}

/// Launchers number and choose cores in their own ways, and all contenders must run on the same ones.
void pin_to(const std::string& core) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(detail::parse_in_range("a core", core, 0, CPU_SETSIZE - 1), &cores);
  if (sched_setaffinity(0, sizeof cores, &cores) != 0) detail::throw_errno("move to core " + core);
}

}  // namespace

Timings measure(Contender& contender, const Trial& trial) { return Loop(contender, trial).run(); }

int contender_main(int argc, char** argv, const std::function<std::unique_ptr<Contender>()>& connect) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 4) {
    fmt::print(stderr, "{} is run by bench/compare\n", argv[0]);
    return 2;
  }
  try {
    const std::unique_ptr<Contender> contender = connect();
    if (arguments[1] != "-") pin_to(split_at_commas(arguments[1]).at(contender->rank()));
    std::optional<DistanceMeter> meter;
    if (const auto path = detail::environment_variable("COMPARE_METER"))
      meter.emplace(*path, contender->rank());
    // Printed at the end, so that nothing wakes the launcher while calls are being timed.
    std::string lines;
    for (const std::string& text : std::span(arguments).subspan(3)) {
      Trial trial = parse_trial(text, contender->size());
      trial.batch_seconds = std::stod(arguments[0]);
      if (arguments[2] != "-") trial.interface = arguments[2];
      if (meter) trial.meter = &*meter;
      const Timings timings = measure(*contender, trial);
      lines += fmt::format(R"({{"batch_means": [{:.5g}], "distances": [{:.3g}], )"
                           R"("single_calls": [{:.5g}], "interface_bytes": {}}})"
                           "\n",
                           fmt::join(timings.batch_means, ","), fmt::join(timings.distances, ","),
                           fmt::join(timings.single_calls, ","),
                           timings.interface_bytes ? fmt::to_string(*timings.interface_bytes) : "null");
    }
    if (contender->rank() == 0) fmt::print("{}", lines);
    std::fflush(stdout);
    contender->barrier();
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", argv[0], error.what());
    return 1;
  }
}

}  // namespace collectives::bench
