#include "sweep/options.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cctype>
#include <limits>
#include <span>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "launch/launch.h"

namespace collectives::bench {
namespace {

using detail::quote;
using detail::throw_invalid;

constexpr std::int64_t most_bytes = std::int64_t{1} << 40;
constexpr std::size_t most_sizes = 100'000;

/// The flags' values as typed. An empty one was not given.
struct Words {
  std::string ranks, backend, timeout, iterations, warmup, step, json;
  std::string collective = "all_reduce";
  std::string least = "8";
  std::string most = "64M";
  std::string factor = "2";
  std::string type = "float";
  std::string op = "sum";
  std::string root = "0";
  std::string checks = "1";
  std::string average = "1";
  std::string gpus = "1";
  std::string threads = "1";
  bool bare = false;
};

void declare(CLI::App& app, Words& words) {
  const auto add = [&](const char* flags, std::string& word, const char* kind, const char* help) {
    return app.add_option(flags, word, help)
        ->type_name(kind)
        ->capture_default_str()
        ->take_last()
        ->check([](const std::string& text) { return text.empty() ? "the value is empty" : ""; });
  };
  add("--ranks", words.ranks, "N", "Ranks to start; by default one per core, from 2 to 8");
  add("--backend", words.backend, "B", "auto, shm, tcp, fabric, gloo or nccl");
  add("--collective", words.collective, "C",
      "all_reduce, reduce, reduce_scatter, broadcast, all_gather, gather,\n"
      "scatter, all_to_all, sendrecv, barrier or all");
  add("-b,--minbytes", words.least, "SIZE", "The first size, in bytes or with K, M or G");
  add("-e,--maxbytes", words.most, "SIZE", "The last size");
  auto* factor = add("-f,--stepfactor", words.factor, "N", "Multiply the size by this at each step");
  add("-i,--stepbytes", words.step, "SIZE", "Add this at each step instead")->excludes(factor);
  add("-n,--iters", words.iterations, "N", "Timed calls; by default as many as fit in 0.2 s");
  add("-w,--warmup_iters", words.warmup, "N", "Untimed calls first; by default a tenth as many");
  add("-d,--datatype", words.type, "TYPE",
      "int8, uint8, int32, uint32, int64, uint64, half, bfloat16, float,\ndouble or all");
  add("-o,--op", words.op, "OP", "sum, prod, min, max, avg, bit_and, bit_or, bit_xor or all");
  add("-r,--root", words.root, "RANK", "The root, or all");
  add("-c,--check", words.checks, "N", "Checked calls for each size; 0 for none");
  add("-a,--average", words.average, "N",
      "Report the time of 0: rank 0, 1: the mean, 2: the fastest, 3: the slowest");
  add("-T,--timeout", words.timeout, "SECONDS", "How long a call may go without progress");
  add("-g,--ngpus", words.gpus, "N", "Only 1: each rank is a process");
  add("-t,--nthreads", words.threads, "N", "Only 1, likewise");
  add("--json", words.json, "FILE", "Also write the results to this file");
  app.add_flag("--bare", words.bare, "With nccl, also time bare NCCL calls");
  app.set_version_flag("--version", std::string(version()));
}

int parse_int(std::string_view flag, std::string_view text, int least,
              int most = std::numeric_limits<int>::max()) {
  return static_cast<int>(detail::parse_in_range(flag, text, least, most));
}

std::size_t parse_size(std::string_view flag, const std::string& text, std::int64_t least) {
  const std::size_t unit = std::string_view("kmg").find(static_cast<char>(std::tolower(text.back())));
  const bool has_unit = unit != std::string_view::npos;
  const std::int64_t scale = has_unit ? std::int64_t{1} << 10 * (unit + 1) : 1;
  const auto number = detail::parse_integer(has_unit ? text.substr(0, text.size() - 1) : text);
  if (!number || *number < least || *number > most_bytes / scale) {
    throw_invalid("{} is {}, but must be a whole number of bytes from {} to 1024G, such as 512, 4K or 64M",
                  flag, quote(text), least);
  }
  return *number * scale;
}

std::vector<std::size_t> parse_sizes(const Words& words) {
  const std::size_t least = parse_size("-b", words.least, 0);
  const std::size_t most = parse_size("-e", words.most, 0);
  const std::size_t factor = parse_int("-f", words.factor, 2, 1 << 20);
  const std::size_t step = words.step.empty() ? 0 : parse_size("-i", words.step, 1);
  if (least > most)
    throw_invalid("-b is {}, but must not be more than -e, which is {}", words.least, words.most);

  std::vector<std::size_t> sizes;
  for (std::size_t size = least; size <= most;
       size = step > 0 ? size + step : std::max(size * factor, size + 1)) {
    if (sizes.size() == most_sizes)
      throw_invalid("-i is {}, but must give at most {} sizes", words.step, most_sizes);
    sizes.push_back(size);
  }
  return sizes;
}

template <class Enum>
struct Alias {
  std::string_view name;
  Enum value;
};

/// One of `names`, in the order of the enumerators, or of nccl-tests' `aliases`; or "all".
template <class Enum>
std::vector<Enum> parse_selection(std::string_view flag, std::string_view text,
                                  std::span<const std::string_view> names,
                                  const std::vector<Alias<Enum>>& aliases) {
  std::vector<std::string_view> choices(names.begin(), names.end());
  for (const auto& alias : aliases) choices.push_back(alias.name);
  choices.emplace_back("all");

  const std::size_t index = detail::parse_choice(flag, text, choices);
  if (index < names.size()) return {static_cast<Enum>(index)};
  if (index < names.size() + aliases.size()) return {aliases[index - names.size()].value};
  std::vector<Enum> all(names.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Enum>(i);
  return all;
}

Options interpret(const Words& words) {
  Options options;
  if (!words.ranks.empty()) options.ranks = parse_int("--ranks", words.ranks, 1, detail::most_local_ranks);
  if (!words.backend.empty()) {
    options.backend =
        static_cast<BackendKind>(detail::parse_choice("--backend", words.backend, detail::backend_names));
  }
  if (!words.timeout.empty()) options.timeout = std::chrono::seconds(parse_int("-T", words.timeout, 1));
  options.collectives = parse_selection<Collective>(
      "--collective", words.collective,
      std::span(collective_names).first(static_cast<std::size_t>(Collective::barrier) + 1),
      {{"allreduce", Collective::all_reduce},
       {"reducescatter", Collective::reduce_scatter},
       {"allgather", Collective::all_gather},
       {"alltoall", Collective::all_to_all}});
  options.types = parse_selection<DataType>(
      "-d", words.type, detail::data_type_names,
      {{"half", DataType::float16}, {"float", DataType::float32}, {"double", DataType::float64}});
  options.ops =
      parse_selection<ReduceOp>("-o", words.op, detail::reduce_op_names, {{"prod", ReduceOp::product}});
  options.sizes = parse_sizes(words);
  if (words.root != "all") options.root = parse_int("-r", words.root, 0);
  if (!words.iterations.empty()) options.iterations = parse_int("-n", words.iterations, 1);
  if (!words.warmup.empty()) options.warmup_iterations = parse_int("-w", words.warmup, 0);
  options.checks = parse_int("-c", words.checks, 0);
  options.average = static_cast<Average>(parse_int("-a", words.average, 0, 3));
  options.json_path = words.json;
  options.bare = words.bare;

  if (options.backend == BackendKind::nccl) {
    if (options.ops.size() > 1) std::erase_if(options.ops, detail::is_bitwise);
  } else if (options.bare) {
    throw_invalid("--bare times NCCL, so it needs --backend nccl");
  }

  if (words.gpus != "1") throw_invalid("-g is {}, but must be 1: use --ranks", quote(words.gpus));
  if (words.threads != "1") throw_invalid("-t is {}, but must be 1: use --ranks", quote(words.threads));
  if (std::ranges::all_of(options.ops, detail::is_bitwise) &&
      std::ranges::all_of(options.types, detail::is_floating)) {
    throw_invalid("-d is {}, but with -o {} must be an integer type", quote(words.type), words.op);
  }
  return options;
}

}  // namespace

std::optional<Options> parse_options(std::vector<std::string> arguments) {
  CLI::App app(
      "Times and checks a collective over a range of sizes.\n"
      "Under a launcher it is one rank; otherwise it starts its own.",
      "allreduce_bench");
  Words words;
  declare(app, words);
  std::ranges::reverse(arguments);  // CLI11 takes them from the back
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw_invalid("{}", error.what());
  }
  return interpret(words);
}

void check_rank_count(const Options& options, int ranks) {
  if (options.ranks.value_or(ranks) != ranks) {
    throw_invalid("--ranks is {}, but the launcher started {}; leave it out", *options.ranks, ranks);
  }
  if (options.root >= ranks)
    throw_invalid("-r is {}, but must be from 0 to {}, or all", *options.root, ranks - 1);
}

}  // namespace collectives::bench
