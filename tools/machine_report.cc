#include "machine_report.h"

#include <collectives/types.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#if COLLECTIVES_HAS_GLOO
#include <gloo/config.h>
#endif

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "algorithms/reduce/targets.h"
#include "backends/gpu_report.h"
#include "base/limits.h"
#include "net/address.h"

namespace collectives::tools {
namespace {

constexpr std::size_t label_width = 14;

/// Those that decide which reductions run, on x86 and Arm.
constexpr auto features_of_interest = std::to_array<std::string_view>(
    {"sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512_bf16", "avx512_fp16",
     "asimd", "asimdhp", "bf16", "sve", "sve2"});

/// The value of the first line of /proc/cpuinfo with that name; empty if there is none.
std::string cpu_info(std::string_view name) {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with(name) && colon != std::string::npos) return line.substr(colon + 2);
  }
  return {};
}

std::string describe_cpu() {
  std::istringstream words(cpu_info("flags") + ' ' + cpu_info("Features"));
  const std::set<std::string, std::less<>> present(std::istream_iterator<std::string>(words), {});
  std::vector<std::string_view> features;
  std::ranges::copy_if(features_of_interest, std::back_inserter(features),
                       [&](std::string_view feature) { return present.contains(feature); });
  const std::string model = cpu_info("model name");
  return report_line("CPU", model.empty() ? "unknown model" : model) +
         report_line("CPU features", fmt::format("{}", fmt::join(features, " "))) +
         report_line("SIMD target", detail::simd_target_in_use()) +
         report_line("Limits", fmt::format("usable cores: {}, available memory: {} MiB",
                                           detail::usable_cores(), detail::available_memory() >> 20U));
}

std::string describe_library(std::string_view label, const detail::LibraryReport& library) {
  std::string text = library.version;
  if (!library.path.empty()) text += fmt::format(" ({})", library.path);
  if (!library.problem.empty())
    text += fmt::format("{}unusable: {}", text.empty() ? "" : ", ", library.problem);
  return report_line(label, text.empty() ? "not found" : text);
}

std::string describe_gloo() {
#if COLLECTIVES_HAS_GLOO
  return fmt::format("Gloo {}.{}.{}", GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR, GLOO_VERSION_PATCH);
#else
  return "no Gloo";
#endif
}

std::string describe_gpus() {
  const detail::GpuReport report = detail::gpu_report();
  std::string text = report.problem.empty() ? "" : report_line("GPUs", "none usable: " + report.problem);
  for (const detail::GpuDeviceReport& gpu : report.gpus) {
    text += report_line(fmt::format("GPU {}", gpu.index),
                        fmt::format("{}, {} MiB, compute capability {}, {}{}{}", gpu.name,
                                    gpu.memory_bytes >> 20U, gpu.compute_capability, gpu.uuid,
                                    gpu.problem.empty() ? "" : ", unusable: ", gpu.problem));
  }
  return text + describe_library("CUDA driver", report.driver) +
         describe_library("CUDA runtime", report.runtime) + describe_library("NCCL", report.nccl);
}

}  // namespace

std::string report_line(std::string_view label, std::string_view text) {
  std::string line = fmt::format("  {:{}}", label, label_width);
  const std::string indent(line.size(), ' ');
  for (const char letter : text) {
    line += letter;
    if (letter == '\n') line += indent;
  }
  return line + '\n';
}

std::string describe_machine() {
  std::vector<std::string> interfaces;
  for (const detail::InterfaceAddress& entry : detail::interface_addresses()) {
    interfaces.push_back(fmt::format("{} ({})", entry.interface, entry.address));
  }
  return describe_cpu() + describe_gpus() +
         report_line("Libraries",
                     fmt::format("collectives {}, {}, {}", version(), describe_gloo(), OTHER_LIBRARIES)) +
         report_line("Interfaces", fmt::format("{}", fmt::join(interfaces, ", ")));
}

std::string describe_interface(const std::string& address) {
  const std::vector<detail::InterfaceAddress> all = detail::interface_addresses();
  const auto found = std::ranges::find(all, address, &detail::InterfaceAddress::address);
  return found == all.end() ? address : fmt::format("{} ({})", found->interface, address);
}

}  // namespace collectives::tools
