// Times the erasure code and saves. docs/checkpoint.md describes it.
#include <array>
#include <cstdio>

#include "launch/launch.h"
#include "launch/program.h"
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
  bool is_rank = false;
};

Options parse(detail::Flags& flags) {
  Options options;
  while (flags.next()) {
    if (flags.is("--only")) {
      options.save = flags.choice(std::to_array<std::string_view>({"encode", "save"})) == 1;
      options.encode = !options.save;
    } else if (flags.is("--mib")) {
      options.mib = static_cast<std::size_t>(flags.number(1, 1 << 20));
    } else if (flags.is("--rounds")) {
      options.rounds = static_cast<int>(flags.number(1, 1000));
    } else if (flags.is("--ranks")) {
      options.ranks = static_cast<int>(flags.number(2, detail::most_local_ranks));
    } else if (flags.is("--folder")) {
      options.folder = flags.value();
    } else if (flags.is("--as-rank")) {
      options.is_rank = true;
    } else {
      flags.refuse();
    }
  }
  return options;
}

bool run(detail::Flags& flags) {
  const Options options = parse(flags);
  if (options.is_rank) return measure_saves(options.mib, options.rounds, options.folder);
  if (options.encode && !measure_encoders(options.mib, options.rounds)) return false;
  if (!options.save) return true;

  if (options.encode) fmt::print("\n");
  (void)std::fflush(stdout);
  detail::JobSpec job{.command = {detail::this_program(), "--as-rank"}, .ranks = options.ranks};
  job.command.insert(job.command.end(), flags.words().begin(), flags.words().end());
  const detail::JobResult result = detail::run_job(job);
  if (!result.succeeded()) throw std::runtime_error(result.failure);
  return true;
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("checkpoint_bench", bench::usage, argc, argv, bench::run);
}
