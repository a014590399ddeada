#include "command/flags.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <limits>
#include <memory>

#include "base/errors.h"
#include "base/text.h"
#include "command/program.h"
#include "models/files/unicode.h"

namespace collectives::tools {
namespace {

/// CLI11 would split a text such as "[a,b]", and take one that starts with a dash for a flag.
void take_texts(std::vector<std::string>& arguments, GenerateFlags& flags) {
  std::vector<std::string> rest;
  std::vector<std::string> systems;
  std::vector<std::string>* list = &rest;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const std::string flag = word->substr(0, word->find('='));
    std::vector<std::string>* const texts = flag == "--prompt"        ? &flags.prompts
                                            : flag == "--prompt-file" ? &flags.prompt_files
                                            : flag == "--stop"        ? &flags.stop_strings
                                            : flag == "--system"      ? &systems
                                                                      : nullptr;
    if (texts == nullptr) {
      if (word->starts_with("--") || *word == "-h") list = &rest;
      list->push_back(*word);
      continue;
    }
    if (*word != flag) {
      texts->push_back(word->substr(flag.size() + 1));
    } else if (++word != arguments.end()) {
      texts->push_back(*word);
    } else {
      detail::throw_invalid("{} needs a {}", flag, flag == "--prompt-file" ? "file" : "text");
    }
    list = flag.starts_with("--prompt") ? texts : &rest;
  }
  arguments = std::move(rest);
  if (systems.size() > 1)
    detail::throw_invalid("--system is given {} times, but may be given once", systems.size());
  if (!systems.empty()) flags.system = detail::skip_byte_order_marks(systems[0]);
}

void check_flags(const GenerateFlags& flags) {
  if (!flags.has_prompts() && !flags.chat) {
    detail::throw_invalid(
        "there is no prompt; give --prompt TEXT or --prompt-file FILE, or --chat to converse");
  }
  if (flags.is_conversation() && !flags.logits_file.empty()) {
    detail::throw_invalid("--logits needs a prompt, since the length of a conversation is not known");
  }
  if (flags.tensor_parallel > 1 && flags.plan == "auto") {
    detail::throw_invalid("--plan auto times stages of one rank; with --tensor-parallel, give a plan file");
  }
  for (const std::string& stop : flags.stop_strings) {
    if (stop.empty()) detail::throw_invalid("--stop is empty, but needs a text");
    if (detail::find_invalid_utf8(stop) != std::string::npos)
      detail::throw_invalid("--stop is not valid UTF-8");
  }
}

/// Anything that is not a number fails every comparison.
double parse_real(const std::string& text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end ? value : std::numeric_limits<double>::quiet_NaN();
}

StageDevice parse_stage_device(const std::string& name) {
  constexpr std::string_view numbered = "cuda:";
  if (name == "auto" || name == "cuda") return {name};
  if (name == "cpu") return {name, Device::cpu()};
  if (!name.starts_with(numbered)) {
    detail::throw_invalid("--device has {}, but must have auto, cpu, cuda or cuda:N", detail::quote(name));
  }
  const auto index =
      detail::parse_in_range("the GPU's number in --device", name.substr(numbered.size()), 0, 1023);
  return {name, Device::cuda(static_cast<int>(index))};
}

DataType parse_cache_type(const std::string& name) {
  if (name == "float32") return DataType::float32;
  if (name == "float16") return DataType::float16;
  detail::throw_invalid("--kv-cache is {}, but must be float32 or float16", detail::quote(name));
}

std::vector<StageDevice> parse_stage_devices(const std::string& list) {
  std::vector<StageDevice> devices;
  for (std::size_t start = 0; start <= list.size();) {
    const std::size_t end = std::min(list.find(',', start), list.size());
    devices.push_back(parse_stage_device(list.substr(start, end - start)));
    start = end + 1;
  }
  return devices;
}

void add_value(CLI::App& command, const char* flag, const char* name, const char* help,
               const std::function<void(const std::string&)>& parse) {
  command.add_option_function<std::string>(flag, parse, help)->type_name(name);
}

template <class Number>
void add_count(CLI::App& command, const char* flag, const char* name, std::int64_t least, std::int64_t most,
               Number& number, const char* help) {
  add_value(command, flag, name, help, [=, &number](const std::string& text) {
    number = detail::parse_in_range(flag, text, least, most);
  });
}

template <class Number>
void add_real(CLI::App& command, const char* flag, const char* name, bool allows_zero, double most,
              std::optional<Number>& number, const char* help) {
  add_value(command, flag, name, help, [=, &number](const std::string& text) {
    const auto value = static_cast<Number>(parse_real(text));
    if (!((allows_zero ? value >= 0 : value > 0) && value <= most)) {
      detail::throw_invalid("{} is {}, but must be a number {} {}", flag, detail::quote(text),
                            allows_zero ? "from 0 to" : "above 0 and at most", most);
    }
    number = value;
  });
}

void add_decoding_flags(CLI::App& command, DecodingFlags& flags) {
  add_real(command, "--temperature", "T", true, 100, flags.temperature,
           "Sample at this temperature (default: 0, greedy; the model's with any of the next three)");
  add_count(command, "--top-k", "K", 0, std::numeric_limits<std::int32_t>::max(), flags.top_k,
            "Sample among the K likeliest tokens, or all for 0 (default: the model's)");
  add_real(command, "--top-p", "P", false, 1, flags.top_p,
           "Sample among the likeliest tokens whose probabilities add up to P (default: the model's)");
  add_count(command, "--seed", "S", 0, std::numeric_limits<std::int64_t>::max(), flags.seed,
            "Sample with this seed (default: 0)");
  add_real(command, "--repetition-penalty", "R", false, 100, flags.repetition_penalty,
           "Above 1, the tokens so far become less likely (default: the model's)");
}

}  // namespace

void add_generate_command(CLI::App& app, std::vector<std::string>& arguments) {
  const auto flags = std::make_shared<GenerateFlags>();
  if (!arguments.empty() && arguments.front() == "generate") take_texts(arguments, *flags);
  flags->arguments = arguments;
  if (flags->system) flags->arguments.insert(flags->arguments.end(), {"--system", *flags->system});
  for (const std::string& stop : flags->stop_strings)
    flags->arguments.insert(flags->arguments.end(), {"--stop", stop});

  CLI::App& command =
      *app.add_subcommand("generate", "Continue prompts with a language model split over stages");
  command.add_option("--model", flags->model, "A Hugging Face folder, a GGUF file, or a name on the Hub")
      ->type_name("PATH_OR_HUB_NAME")
      ->required();
  command.add_option("--prompt", "The texts to continue, or with --chat the messages to answer")
      ->type_name("TEXT...");
  command.add_option("--prompt-file", "Files or pipes that each hold one more prompt; - is standard input")
      ->type_name("FILE...");
  command.add_flag("--chat", flags->chat,
                   "Apply the model's chat template; without a prompt, answer each line of standard input");
  command.add_option("--system", "The system message; implies --chat")->type_name("TEXT");
  command.add_option("--stop", "End a sequence before this text; may be given several times")
      ->type_name("TEXT");
  add_count(command, "--max-tokens", "K", 1, std::numeric_limits<std::int32_t>::max(), flags->max_tokens,
            "The most new tokens for each prompt (default: 128)");
  command.add_flag("--ignore-eos", flags->ignore_eos, "Go on after the model's end token");
  add_decoding_flags(command, flags->decoding);
  add_value(command, "--kv-cache", "float32|float16",
            "The type of keys and values (default: float16 for a quantised model, else float32)",
            [flags](const std::string& text) { flags->cache_type = parse_cache_type(text); });

  add_count(
      command, "--stages", "N", 1, most_stages(), flags->stages,
      "How many stages share the layers (default: as the launcher's ranks, the plan or --device say, or 1)");
  add_count(command, "--tensor-parallel", "T", 1, most_stages(), flags->tensor_parallel,
            "How many ranks share each layer of a stage, which makes one answer quicker (default: 1)");
  add_count(command, "--threads", "N", 1, 1024, flags->threads,
            "For each rank (default: its share of the cores)");
  add_count(command, "--micro-batches", "M", 1, 4096, flags->micro_batches,
            "How many are in flight (default: one for each stage)");
  command
      .add_option("--plan", flags->plan,
                  "A plan file, a split planned from a short profile, or equal layer counts (default: "
                  "equal bytes of weights, adjusted by a profile for long runs of several prompts)")
      ->type_name("FILE|auto|even");
  add_value(command, "--device", "D[,D...]",
            "auto (the default), cpu, cuda or cuda:N, for all ranks or for each",
            [flags](const std::string& text) { flags->devices = parse_stage_devices(text); });
  command.add_flag("--keep-going", flags->keep_going, "When a rank is lost, finish the text on the others");

  command.add_flag("--json", flags->json, "Print the tokens, the texts and the figures as JSON, at the end");
  command.add_option("--logits", flags->logits_file, "Write every new token's logits to a NumPy file")
      ->type_name("FILE");

  command.add_option("--transcript", flags->transcript)->group("");  // hidden
  command.add_option("--relay", flags->relay)->group("");

  command.callback([flags] {
    flags->chat |= flags->system.has_value();
    check_flags(*flags);
    run_generate(*flags);
  });
}

}  // namespace collectives::tools
