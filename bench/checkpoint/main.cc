// Times the erasure code and saves. docs/checkpoint.md describes it.
#include <array>
#include <cstdio>

#include "core/errors.h"
#include "core/text.h"
#include "launch/launch.h"
#include "modes.h"

namespace collectives::bench {
namespace {

constexpr std::string_view usage = R"(Usage: checkpoint_bench [options]
  --only MODE    encode or save (default: both)
  --mib N        the data to encode, and each rank's state (default 256)
  --rounds N     how often each thing is timed (default 9)
  --ranks N      how many ranks save (default 4)
  --folder PATH  where to write the files that a save is compared with (default .)
)";

struct Options {
  bool encode = true;
  bool save = true;
  std::size_t mib = 256;
  int rounds = 9;
  int ranks = 4;
  std::string folder = ".";
  bool help = false;
  bool is_rank = false;
};

Options parse(std::span<const std::string> arguments) {
  Options options;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& flag = *next++;
    const auto value = [&]() -> std::string_view {
      if (next == arguments.end()) detail::throw_invalid("{} needs a value", flag);
      return *next++;
    };
    if (flag == "--only") {
      options.save =
          detail::parse_choice(flag, value(), std::to_array<std::string_view>({"encode", "save"})) == 1;
      options.encode = !options.save;
    } else if (flag == "--mib") {
      options.mib = static_cast<std::size_t>(detail::parse_in_range(flag, value(), 1, 1 << 20));
    } else if (flag == "--rounds") {
      options.rounds = static_cast<int>(detail::parse_in_range(flag, value(), 1, 1000));
    } else if (flag == "--ranks") {
      options.ranks = static_cast<int>(detail::parse_in_range(flag, value(), 2, detail::most_local_ranks));
    } else if (flag == "--folder") {
      options.folder = value();
    } else if (flag == "--as-rank") {
      options.is_rank = true;
    } else if (flag == "--help") {
      options.help = true;
    } else {
      detail::throw_invalid("there is no option {}", detail::quote(flag));
    }
  }
  return options;
}

int run(const std::vector<std::string>& arguments) {
  Options options;
  try {
    options = parse(arguments);
  } catch (const Error& error) {
    fmt::print(stderr, "checkpoint_bench: {}\n{}", error.what(), usage);
    return 2;
  }
  if (options.help) {
    fmt::print("{}", usage);
    return 0;
  }
  if (options.is_rank) return measure_saves(options.mib, options.rounds, options.folder) ? 0 : 1;
  if (options.encode && !measure_encoders(options.mib, options.rounds)) return 1;
  if (!options.save) return 0;

  if (options.encode) fmt::print("\n");
  (void)std::fflush(stdout);
  detail::JobSpec job{.command = {detail::this_program(), "--as-rank"}, .ranks = options.ranks};
  job.command.insert(job.command.end(), arguments.begin(), arguments.end());
  const detail::JobResult result = detail::run_job(job);
  if (!result.succeeded()) throw std::runtime_error(result.failure);
  return 0;
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  try {
    return collectives::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "checkpoint_bench: {}\n", error.what());
    return 1;
  }
}
