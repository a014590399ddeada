#include "generate/command.h"

#include <fmt/core.h>

#include "models/files/tokenizer.h"

namespace collectives::detail {
namespace {

using test::SlowModel;

TEST(GenerateCommand, StreamsWhatItsJsonHolds) {
  const SlowModel model;
  const Words command = generate_command(model) + Words{"--device", "cpu", "--prompt",     "hello", "the end",
                                                        "--seed",   "3",   "--max-tokens", "30"};
  const std::string logits = model.folder() / "logits.npy";
  const nlohmann::json report = json_from(command + Words{"--stages", "3", "--logits", logits});
  EXPECT_LT(error_in_logits(model, report, logits), 1e-4);
  ASSERT_EQ(report["stages"].size(), 3U);
  for (const auto& stage : report["stages"]) {
    EXPECT_TRUE(stage["busy_seconds"] > 0 && stage["transfer_seconds"] > 0 &&
                stage["peak_memory_bytes"] >= stage["idle_memory_bytes"] && stage["idle_memory_bytes"] > 0)
        << stage;
  }

  Process streaming(command);
  ASSERT_EQ(streaming.wait(), 0) << streaming.err();
  const auto text = [&](int index) { return report["sequences"][index]["text"].get<std::string>(); };
  EXPECT_EQ(streaming.out(), "==> prompt 1 <==\n" + text(0) + "\n\n==> prompt 2 <==\n" + text(1) + "\n");
  EXPECT_TRUE(has_text(streaming.err(), "tokens/s") && has_text(streaming.err(), "waiting"))
      << streaming.err();
}

TEST(GenerateCommand, TakesPromptsAsTheyAre) {
  const SlowModel model;
  const Words prompts = {"--json", "[a,b]", "- \"é\"\n\\", "run", "%%", "{}", "-h", "from a file\n"};
  const std::string file = model.folder() / "prompt.txt";
  test::write_file(file, prompts.back());
  const nlohmann::json report =
      json_from(generate_command(model) + Words{"--prompt"} + Words(prompts.begin(), prompts.end() - 2) +
                Words{"--prompt=-h", "--prompt-file", file, "--device", "cpu,cpu", "--max-tokens", "1"});
  EXPECT_EQ(report["stages"].size(), 2U);
  const Tokenizer tokenizer(model.folder());
  Words found;
  for (const auto& sequence : report["sequences"]) {
    found.push_back(tokenizer.decode(sequence["prompt_tokens"].get<std::vector<int>>(), SpecialTokens::skip));
  }
  EXPECT_EQ(found, prompts);
}

TEST(GenerateCommand, FollowsAPlanUnderALauncherAcrossHosts) {
  const SlowModel model;
  const std::string plan = model.folder() / "plan.json";
  test::write_file(plan, R"({"micro_batches": 3, "stages": [{"layers": 1}, {"layers": 4}]})");
  const Words command =
      generate_command(model) + Words{"--device", "cpu", "--prompt", "x", "y", "--max-tokens", "9"};
  const nlohmann::json report =
      json_from(under_launcher(2, "export COLLECTIVES_HOST_ID=$RANK COLLECTIVES_SOCKET_IFNAME=lo") + command +
                Words{"--plan", plan});
  EXPECT_TRUE(report["stages"][1]["layers"] == 4 && report["micro_batches"] == 3) << report;
  EXPECT_TRUE(report["sequences"] == json_from(command)["sequences"]);
}

TEST(GenerateCommand, ReadsPromptsFromPipes) {
  const SlowModel model;
  const std::string plan = model.folder() / "plan.json";
  test::write_file(plan, R"({"stages": [{"layers": 5}]})");
  const Words command = generate_command(model) + Words{"--device", "cpu", "--max-tokens", "3"};
  const Words piped = {"bash", "-c", R"(printf one | "$@" --prompt-file /dev/stdin <(printf two))", "bash"};
  const nlohmann::json wanted = json_from(command + Words{"--prompt", "one", "two"})["sequences"];
  for (const Words& stages : {Words{}, Words{"--stages", "2"}, Words{"--plan", plan}}) {
    EXPECT_EQ(json_from(piped + command + stages)["sequences"].dump(), wanted.dump());
  }
}

TEST(GenerateCommand, SkipsAByteOrderMarkAndReadsADashAsStandardInput) {
  const SlowModel model;
  const std::string file = model.folder() / "prompt.txt";
  test::write_file(file, "\uFEFFtwo");
  const Words command = generate_command(model) + Words{"--device", "cpu", "--max-tokens", "1", "--prompt"};
  const nlohmann::json wanted = json_from(command + Words{"one", "two", "six"})["sequences"];
  const Words piped = {"bash", "-c", "printf '\uFEFFsix' | \"$@\"", "bash"};
  for (const char* stages : {"1", "2"}) {
    const Words flags = {"\uFEFFone", "--prompt-file", file, "-", "--stages", stages};
    EXPECT_EQ(json_from(piped + command + flags)["sequences"].dump(), wanted.dump());
  }
}

TEST(GenerateCommand, ReadsEveryLineEndOfAPromptFileAlike) {
  const SlowModel model;
  const std::string file = model.folder() / "prompt.txt";
  test::write_file(file, "a\r\nb\rc\n");
  const Words command = generate_command(model) + Words{"--device", "cpu", "--max-tokens", "1"};
  EXPECT_EQ(json_from(command + Words{"--prompt-file", file})["sequences"].dump(),
            json_from(command + Words{"--prompt", "a\nb\nc\n"})["sequences"].dump());
}

TEST(GenerateCommand, RefusesAPromptInUtf16) {
  const SlowModel model;
  test::write_file(model.folder() / "prompt.txt", std::string_view("h\0i\0", 4));
  Process job(generate_command(model) + Words{"--prompt-file", "prompt.txt"}, model.folder());
  EXPECT_EQ(job.wait(), 2);
  EXPECT_TRUE(has_text(job.err(), "prompt.txt: byte 1 is zero")) << job.err();
}

TEST(GenerateCommand, NotesWhatHasNoEffect) {
  const SlowModel model;
  const std::string plan = model.folder() / "plan.json";
  test::write_file(plan, R"({"schedule": "1f1b", "stages": [{"layers": 1}, {"layers": 4}]})");
  Process job(generate_command(model) + Words{"--device", "cpu", "--prompt", "a", "--max-tokens", "1",
                                              "--plan", plan, "--temperature", "0", "--top-k", "5"});
  EXPECT_EQ(job.wait(), 0);
  for (const char* note : {"--top-k has no effect", "training schedule 1f1b, which is not applied"}) {
    EXPECT_TRUE(has_text(job.err(), note) && job.err().find(note) == job.err().rfind(note)) << job.err();
  }
}

TEST(GenerateCommand, PlansWhenAskedOrWhenItPays) {
  const SlowModel model;
  for (const auto& [flags, plans] : std::vector<std::pair<Words, bool>>{
           {{"--stages", "2", "--prompt", "a", "b"}, true},
           {{"--stages", "2", "--prompt", "a"}, false},
           {{"--stages", "2", "--prompt", "a", "b", "--max-tokens", "127"}, false},
           {{"--stages", "2", "--prompt", "a", "b", "--plan", "even"}, false},
           {{"--prompt", "a", "b", "--micro-batches", "2"}, false},
           {{"--prompt", "a", "--plan", "auto"}, true},
           {{"--stages", "3", "--prompt", "a", "--plan", "auto"}, true}}) {
    const nlohmann::json report =
        json_from(generate_command(model) + flags + Words{"--device", "cpu", "--ignore-eos"});
    EXPECT_EQ(report.value("predicted_step_seconds", 0.) > 0, plans) << flags.back();
    EXPECT_TRUE(report["step_seconds"] > 0 && report["stages"][0].contains("speed") == plans) << flags.back();
  }
}

TEST(GenerateCommand, GoesOnWhileItsOutputIsNotRead) {
  const SlowModel model;
  const Scratch folder;
  // The pipe is full before the command starts, and is read only once the other stage has finished.
  const std::string pager = R"(set -o pipefail
    if [ "$RANK" = 1 ]; then "$@"; status=$?; : > finished; exit $status; fi
    { dd if=/dev/zero of=/dev/stdout oflag=nonblock status=none 2> /dev/null; "$@"; } |
      { until [ -e finished ]; do sleep 0.02; done; tr -d '\0' > text; })";
  const Words command =
      generate_command(model) + Words{"--device", "cpu", "--prompt", "a", "b", "--seed", "1"};
  Process job(under_launcher(2) + Words{"bash", "-c", pager, "bash"} + command, folder.path());
  EXPECT_EQ(job.wait(), 0) << job.err();
  Process plain(command);
  EXPECT_EQ(plain.wait(), 0);
  EXPECT_EQ(folder.read("text"), plain.out());
}

struct BadInput {
  const char* name;
  Words flags;
  Words message;
  const char* file = nullptr;
  /// A JSON patch; or, if it is empty, the file is cut short; or, if it is null, removed.
  const char* patch = nullptr;
};

void PrintTo(const BadInput& input, std::ostream* out) { *out << input.name; }

class GenerateRefuses : public ::testing::TestWithParam<BadInput> {};

TEST_P(GenerateRefuses, OnEveryRank) {
  const BadInput& input = GetParam();
  const SlowModel model;
  test::write_file(model.folder() / "plan.json", R"({"stages": [{"layers": 1}, {"layers": 4}]})");
  if (input.file != nullptr) {
    const std::filesystem::path path = model.folder() / input.file;
    if (input.patch == nullptr) {
      std::filesystem::remove(path);
    } else if (*input.patch == '\0') {
      std::filesystem::resize_file(path, std::filesystem::file_size(path) - 9);
    } else {
      test::patch_json(path, input.patch);
    }
  }
  Process job(under_launcher(2) + generate_command(model) + Words{"--prompt", "hi"} + input.flags,
              model.folder());
  EXPECT_EQ(job.wait(), 1);
  EXPECT_EQ(job.out(), "");
  for (const int rank : {0, 1}) EXPECT_TRUE(rank_said(job.err(), rank, input.message)) << job.err();
}

std::vector<BadInput> bad_inputs() {
  const char* config = "config.json";
  const char* weights = "model.safetensors";
  return {
      {"missing_weights", {}, {weights}, weights},
      {"truncated_weights", {}, {weights}, weights, ""},
      {"other_shape", {}, {weights, "gate_proj"}, config, R"({"intermediate_size": 81})"},
      {"missing_layer", {}, {weights, "model.layers.5."}, config, R"({"num_hidden_layers": 6})"},
      {"spare_layer",
       {},
       {weights, "model.layers.4.", "num_hidden_layers"},
       config,
       R"({"num_hidden_layers": 4})"},
      {"missing_head", {}, {weights, "lm_head"}, config, R"({"tie_word_embeddings": false})"},
      {"architecture", {}, {config, "model_type"}, config, R"({"model_type": "gpt2"})"},
      {"rope_scaling", {}, {config, "rope_type"}, config, R"({"rope_scaling": {"rope_type": "yarn"}})"},
      {"tokenizer", {}, {"tokenizer.json", "dropout"}, "tokenizer.json", R"({"model": {"dropout": 0.5}})"},
      {"empty_prompt", {""}, {"prompt 2 (--prompt) is empty"}},
      {"prompt_not_utf8", {"\xff"}, {"prompt 2", "UTF-8"}},
      {"long_prompt",
       {std::string(128, 'x')},
       {"prompt 2 has 129 tokens", "max_position_embeddings", config}},
      {"other_stages", {"--stages", "3"}, {"--stages is 3", "2 ranks"}},
      {"other_tensor_parallel", {"--tensor-parallel", "3"}, {"does not divide the launcher's 2 ranks"}},
      {"plan_layers",
       {"--plan", "plan.json"},
       {"plan.json", "\"layers\" add up to 4"},
       "plan.json",
       R"({"stages": [{"layers": 2}, {"layers": 2}]})"},
      {"plan_stages",
       {"--plan", "plan.json"},
       {"plan.json", "\"stages\""},
       "plan.json",
       R"({"stages": [{"layers": 5}]})"},
      {"missing_gpu", {"--device", "cpu,cuda:999"}, {"rank 1", "cuda:999"}},
      {"logits_file", {"--logits", "no/such.npy"}, {"no/such.npy"}},
  };
}

INSTANTIATE_TEST_SUITE_P(BadInputs, GenerateRefuses, ::testing::ValuesIn(bad_inputs()),
                         ::testing::PrintToStringParamName());

TEST(GenerateCommand, RefusesWrongUsageOnce) {
  const SlowModel model;
  for (const auto& [flags, message] : std::vector<std::pair<Words, std::string>>{
           {{}, "there is no prompt"},
           {{"--prompt", "", "--stages", "2"}, "is empty"},
           {{"--prompt", "a", "--stages", "6"}, "num_hidden_layers is 5, which is too few for 6 stages"},
           {{"--prompt", "a", "--stages", "3", "--device", "cpu,cpu"}, "--device has 2 entries"},
           {{"--prompt", "a", "--tensor-parallel", "5"}, "4 attention heads, which is too few for 5"},
           {{"--prompt", "a", "--tensor-parallel", "2", "--plan", "auto"}, "give a plan file"},
           {{"--prompt", "a", "--kv-cache", "int8"}, "must be float32 or float16"},
           {{"--prompt", "a", "--device", "cpu,"}, "--device has \"\""},
           {{"--prompt", "a", "--temperature", "nan"}, "--temperature is \"nan\""},
           {{"--prompt-file", "no/such"}, "no/such: cannot open it"},
           {{"--prompt", "a", "--repetition-penalty", "0"}, "--repetition-penalty is \"0\""},
           {{"--prompt-file", "/dev/zero"}, "at most 64 MiB"},
           {{"--prompt", "a", "--top-p", "0"}, "--top-p is \"0\""},
           {{"--prompt", "a", "--max-tokens", "0"}, "--max-tokens"}}) {
    Process job(generate_command(model) + flags);
    EXPECT_EQ(job.wait(), 2) << message;
    EXPECT_TRUE(has_text(job.err(), message) && sorted_lines(job.err()).size() == 1) << job.err();
  }
}

}  // namespace
}  // namespace collectives::detail
