// compute_bench: times each operation of the compute core beside the device's copy bandwidth.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <optional>

#include "base/clock.h"
#include "base/errors.h"
#include "base/text.h"
#include "cases.h"
#include "compute/block_formats.h"
#include "launch/program.h"

namespace collectives::bench {
namespace {

constexpr std::string_view usage = R"(Times each operation of the compute core at decode and prompt sizes.
Usage: compute_bench [OPTION VALUE]...
  --device NAME   auto (default), cpu, cuda or cuda:N
  --threads T     CPU threads (default: one for each core)
  --model NAME    the shapes of small (SmolLM2-135M), large (Llama 3 8B) or both (default)
  --type NAME     of the weights: bfloat16 (default), float16, float32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K,
                  Q5_K or Q6_K. A product whose inputs are not whole blocks is left out.
  --only TEXT     time only the operations whose names contain TEXT
  --json FILE     also write the results there
)";

struct ComputeOptions {
  std::string device = "auto";
  int threads = 0;
  std::string_view model = "both";
  WeightFormat format;
  std::string only;
  std::optional<std::string> json;
};

ComputeOptions parse_compute_options(detail::Flags& flags) {
  constexpr auto models = std::to_array<std::string_view>({"small", "large", "both"});
  std::vector<WeightFormat> formats{{DataType::bfloat16}, {DataType::float16}, {DataType::float32}};
  for (std::size_t at = 0; at < detail::block_formats.size(); ++at)
    formats.push_back({.quantization = static_cast<compute::Quantization>(at)});
  std::vector<std::string_view> format_names(formats.size());
  std::ranges::transform(formats, format_names.begin(), &WeightFormat::name);
  ComputeOptions options;
  while (flags.next()) {
    if (flags.is("--device")) {
      options.device = flags.value();
    } else if (flags.is("--threads")) {
      options.threads = static_cast<int>(flags.number(1, 1024));
    } else if (flags.is("--type")) {
      options.format = formats[flags.choice(format_names)];
    } else if (flags.is("--only")) {
      options.only = flags.value();
    } else if (flags.is("--json")) {
      options.json = flags.value();
    } else if (flags.is("--model")) {
      options.model = models[flags.choice(models)];
    } else {
      flags.refuse();
    }
  }
  return options;
}

/// The median seconds per call. Calls take turns among sets of operands that together exceed any cache,
/// unless they are so small that only latency counts. They are recorded, so a GPU's figure has no launch
/// cost.
double time_case(compute::ComputeDevice& device, const ComputeCase& timed) {
  constexpr std::size_t working_set_bytes = std::size_t{256} << 20;
  constexpr std::size_t most_sets = 400;
  constexpr double least_batch_seconds = 0.02;
  std::vector<std::function<void()>> calls(std::min((working_set_bytes - 1) / timed.bytes + 1, most_sets));
  std::ranges::generate(calls, timed.prepare);
  const compute::Recording recording = device.record([&] {
    for (const auto& call : calls) call();
  });
  const auto time_batch = [&](std::size_t replays) {
    device.synchronize();
    const detail::TimePoint start = detail::Clock::now();
    for (std::size_t done = 0; done < replays; ++done) recording.replay();
    device.synchronize();
    return std::chrono::duration<double>(detail::Clock::now() - start).count();
  };

  time_batch(1);
  std::size_t replays = 1;
  std::array<double, 5> batches{};
  while ((batches[0] = time_batch(replays)) < least_batch_seconds) replays *= 2;
  std::generate(batches.begin() + 1, batches.end(), [&] { return time_batch(replays); });
  std::ranges::sort(batches);
  return batches[batches.size() / 2] / static_cast<double>(replays * calls.size());
}

void run_compute_bench(const ComputeOptions& options) {
  compute::ComputeDevice device(options.device, {.threads = options.threads});
  std::vector<std::pair<std::string_view, ComputeCase>> cases;
  for (const ModelShape& model : {small_model, large_model}) {
    if (options.model != "both" && options.model != model.name) continue;
    for (ComputeCase& one : model_cases(device, model, options.format)) {
      if (one.operation.find(options.only) != std::string::npos)
        cases.emplace_back(model.name, std::move(one));
    }
  }
  if (cases.empty())
    detail::throw_invalid("--only is {}, which is in no operation's name", detail::quote(options.only));
  std::ofstream file;
  if (options.json) {
    file.open(*options.json);
    if (!file) detail::throw_errno("write " + detail::quote(*options.json));
  }

  const ComputeCase copy = copy_case(device);
  const double copy_rate = static_cast<double>(copy.bytes) / time_case(device, copy) / 1e9;
  std::cout << fmt::format("{}, {} weights\ncopy: {:.1f} GB/s, read plus written\n\n", device.description(),
                           options.format.name(), copy_rate)
            << fmt::format("{:<6}{:<18}{:>5}{:>12}{:>9}{:>9}{:>10}\n", "model", "operation", "rows", "us",
                           "GB/s", "of copy", "GFLOP/s");
  std::string results;
  for (const auto& [model, timed] : cases) {
    const double seconds = time_case(device, timed);
    const double rate = static_cast<double>(timed.bytes) / seconds / 1e9;
    const double gflops = static_cast<double>(timed.flops) / seconds / 1e9;
    std::cout << fmt::format("{:<6}{:<18}{:>5}{:>12.2f}{:>9.1f}{:>8.0f}%{:>10}\n", model, timed.operation,
                             timed.rows, seconds * 1e6, rate, 100 * rate / copy_rate,
                             timed.flops > 0 ? fmt::format("{:.1f}", gflops) : "-")
              << std::flush;
    results += results.empty() ? "\n" : ",\n";
    results += fmt::format(
        R"({{"model": "{}", "operation": "{}", "rows": {}, "seconds": {}, "bytes": {}, "flops": {}}})", model,
        timed.operation, timed.rows, seconds, timed.bytes, timed.flops);
  }
  if (!options.json) return;
  file << fmt::format(
      R"({{"version": 1, "device": {}, "weights": "{}", "copy_gb_per_s": {}, "results": [{}]}})",
      detail::quote(device.description()), options.format.name(), copy_rate, results);
  if (!(file << '\n' << std::flush)) detail::throw_errno("write " + detail::quote(*options.json));
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("compute_bench", bench::usage, argc, argv, [](detail::Flags& flags) {
    bench::run_compute_bench(bench::parse_compute_options(flags));
    return true;
  });
}
