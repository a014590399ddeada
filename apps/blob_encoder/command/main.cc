#include <csignal>
#include <set>

#include "base/errors.h"
#include "command/commands.h"
#include "cuda/runtime.h"

namespace blob {

void say(const std::string& text) { (void)std::fprintf(stderr, "blob_encoder: %s\n", text.c_str()); }

Devices open_devices(const Options& options, int local_rank, Workers& workers, Progress& progress) {
  if (!options.uses_gpu) return open_cpu(workers, progress);
  const int gpus = std::max(collectives::detail::load_cuda().device_count, 1);
  return open_gpu(options.gpu.value_or(local_rank % gpus), progress);
}

void refuse_overwriting(const Options& options, std::span<const std::filesystem::path> outputs) {
  std::set<std::filesystem::path> inputs;
  const auto real_path = [](const std::filesystem::path& path) {
    std::error_code missing;
    return std::filesystem::canonical(path, missing);
  };
  for (const auto& input : options.inputs) inputs.insert(real_path(input));
  for (const auto& setup : {options.g1, options.g2}) inputs.insert(real_path(setup.value_or("")));
  for (const auto& output : outputs) {
    if (const auto path = real_path(output); !path.empty() && inputs.contains(path))
      collectives::detail::throw_invalid("{}: it is both an input and an output", output.string());
  }
}

}  // namespace blob

int main(int argc, char** argv) try {
  // A write beyond `ulimit -f` then fails, and its draft is removed.
  (void)std::signal(SIGXFSZ, SIG_IGN);
  if (const auto options = blob::parse_options({argv, static_cast<std::size_t>(argc)})) {
    (options->decodes ? blob::run_decode : blob::run_encode)(*options);
  } else {
    fmt::print("{}", blob::usage);
  }
  return 0;
} catch (const collectives::Error& error) {
  blob::say(error.what());
  return error.code() == collectives::ErrorCode::invalid_argument ? 2 : 1;
} catch (const std::exception& error) {
  blob::say(error.what());
  return 1;
}
