#include "command/options.h"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <sstream>

#include "base/errors.h"
#include "base/limits.h"
#include "base/text.h"

namespace blob {

const std::string_view usage = R"(Cuts blobs into Reed-Solomon frames with KZG proofs, in EigenDA's format.
Usage: blob_encoder encode PAYLOAD... --g1 FILE --frames C --frame-length L --output FILE [OPTION...]
       blob_encoder decode FILE --frames C --use FIRST-LAST[,...] --output FILE [OPTION...]
  --g1 FILE          the setup's G1 points
  --g2 FILE          encode: its G2 points, for the length commitment and the length proof
  --frames C         how many frames a blob has: a power of two
  --frame-length L   encode: the symbols in a frame: a power of two
  --output FILE      for several payloads a folder, which gets NAME.frames for each
  --json             encode: print the commitments as JSON
  --use LIST         decode: the frames to read, counted from 0, such as 0-3,9
  --commitment HEX   decode: refuse a payload that has another; it needs --g1
  --form NAME        what the payload's symbols are: coefficients (default) or evaluations
  --device NAME      cpu (default), cuda or cuda:N
  --threads T        CPU threads (default: one for each core)
Under a launcher, the ranks share the work of encode.
)";

namespace {

namespace detail = collectives::detail;
using detail::throw_invalid;

/// The flags that were given, and not yet taken.
class GivenFlags {
 public:
  explicit GivenFlags(std::span<char*> arguments) {
    std::vector<option> known{{"help", no_argument, nullptr, 'h'}, {"json", no_argument, nullptr, 0}};
    for (const char* name :
         {"g1", "g2", "frames", "frame-length", "output", "use", "commitment", "form", "device", "threads"}) {
      known.push_back({name, required_argument, nullptr, 0});
    }
    known.push_back({});
    const auto count = static_cast<int>(arguments.size());
    int index = 0;
    for (int found = 0;
         (found = ::getopt_long(count, arguments.data(), "-:h", known.data(), &index)) != -1;) {
      if (found == '?' && ::optopt != 0) throw_invalid("there is no option -{:c}", ::optopt);
      if (found == '?') throw_invalid("there is no option {}", detail::quote(arguments[::optind - 1]));
      if (found == ':') throw_invalid("{} needs a value", arguments[::optind - 1]);
      const char* const name = found == 'h' ? "help" : known[index].name;
      if (found == 1) {
        words.emplace_back(::optarg);
      } else if (!values_.emplace(name, ::optarg != nullptr ? ::optarg : "").second) {
        throw_invalid("--{} is given twice", name);
      }
    }
    words.insert(words.end(), arguments.begin() + ::optind, arguments.end());
  }

  std::optional<std::string> take(const std::string& name) {
    auto node = values_.extract(name);
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
  }
  std::string require(const std::string& name) {
    const std::optional<std::string> value = take(name);
    if (!value || value->empty()) throw_invalid("{} needs --{}", words[0], name);
    return *value;
  }
  std::size_t power_of_two(const std::string& name) {
    const auto value =
        static_cast<std::size_t>(detail::parse_in_range("--" + name, require(name), 1, most_symbols));
    if (!std::has_single_bit(value)) throw_invalid("--{} is {}, but must be a power of two", name, value);
    return value;
  }
  void refuse_the_rest() const {
    if (!values_.empty()) throw_invalid("{} has no option --{}", words[0], values_.begin()->first);
  }

  std::vector<std::string> words;

 private:
  std::map<std::string, std::string> values_;
};

std::vector<bool> parse_uses(const std::string& list, std::size_t frames) {
  std::vector<bool> uses(frames);
  std::istringstream ranges(list + ",");
  for (std::string range; std::getline(ranges, range, ',');) {
    const std::size_t dash = range.find('-');
    const auto last_frame = static_cast<std::int64_t>(frames) - 1;
    const auto first = detail::parse_in_range("a frame of --use", range.substr(0, dash), 0, last_frame);
    const auto last = dash == std::string::npos
                          ? first
                          : detail::parse_in_range("the end of a range of --use", range.substr(dash + 1),
                                                   first, last_frame);
    std::fill(uses.begin() + first, uses.begin() + last + 1, true);
  }
  return uses;
}

std::string parse_commitment(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (text.starts_with("0x")) text.erase(0, 2);
  if (text.size() != 64 || text.find_first_not_of("0123456789abcdef") != std::string::npos)
    throw_invalid("--commitment is {}, but must be 64 hexadecimal digits", detail::quote(text));
  return text;
}

void parse_device(const std::string& name, Options& options) {
  options.uses_gpu = name != "cpu";
  if (name.starts_with("cuda:")) {
    options.gpu = static_cast<int>(detail::parse_in_range("the GPU of --device", name.substr(5), 0, 1023));
  } else if (name != "cpu" && name != "cuda") {
    throw_invalid("--device is {}, but must be cpu, cuda or cuda:N", detail::quote(name));
  }
}

}  // namespace

std::optional<Options> parse_options(std::span<char*> arguments) {
  GivenFlags flags(arguments);
  if (flags.take("help")) return {};
  if (flags.words.empty()) throw_invalid("the command is missing: give encode, decode or --help");
  Options options;
  options.decodes = detail::parse_choice("the command", flags.words[0],
                                         std::to_array<std::string_view>({"encode", "decode"})) == 1;
  options.inputs.assign(flags.words.begin() + 1, flags.words.end());
  if (options.decodes ? options.inputs.size() != 1 : options.inputs.empty())
    throw_invalid("{} needs {}", flags.words[0],
                  options.decodes ? "exactly one file of frames" : "a payload");
  options.frames = flags.power_of_two("frames");
  options.output = flags.require("output");
  if (options.decodes) {
    options.uses = parse_uses(flags.require("use"), options.frames);
    options.g1 = flags.take("g1");
    if (const auto commitment = flags.take("commitment")) options.commitment = parse_commitment(*commitment);
    if (options.commitment.has_value() != options.g1.has_value())
      throw_invalid("decode needs both --commitment and --g1, or neither");
  } else {
    options.g1 = flags.require("g1");
    options.g2 = flags.take("g2");
    options.frame_length = flags.power_of_two("frame-length");
    if (options.frames * options.frame_length > most_symbols) {
      throw_invalid("--frames times --frame-length is {}, but may be at most {}",
                    options.frames * options.frame_length, most_symbols);
    }
    options.json = flags.take("json").has_value();
  }
  if (const auto form = flags.take("form")) {
    constexpr auto names = std::to_array<std::string_view>({"coefficients", "evaluations"});
    options.form = static_cast<Form>(detail::parse_choice("--form", *form, names));
  }
  parse_device(flags.take("device").value_or("cpu"), options);
  const auto threads = flags.take("threads");
  options.threads = threads ? static_cast<int>(detail::parse_in_range("--threads", *threads, 1, 1024))
                            : detail::usable_cores();
  flags.refuse_the_rest();
  return options;
}

}  // namespace blob
