// Times the erasure code and saves. docs/checkpoint.md describes it.
#include <array>
#include <cstdio>

#include "core/errors.h"
#include "core/text.h"
#include "modes.h"

namespace collectives::bench {
namespace {

constexpr std::string_view usage = R"(Usage: checkpoint_bench [options]
  --only MODE    encode or save (default: both)
  --mib N        the data to encode, and each rank's state (default 256)
  --rounds N     how often each thing is timed (default 9)
)";

struct Options {
  bool encode = true;
  bool save = true;
  std::size_t mib = 256;
  int rounds = 9;
  bool help = false;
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
  return !options.encode || measure_encoders(options.mib, options.rounds) ? 0 : 1;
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
