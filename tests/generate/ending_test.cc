// The ways in which `collectives generate` ends early.
#include <fmt/core.h>

#include <csignal>
#include <fstream>

#include "generate/command.h"

namespace collectives::detail {
namespace {

using test::SlowModel;

/// A generation that outlasts any test.
constexpr test::TinyModel long_model{.context_length = 1 << 18};
constexpr std::size_t endless_tokens = 250000;
Words endless() {
  return {"--device",
          "cpu",
          "--prompt",
          "a",
          "b",
          "--ignore-eos",
          "--seed",
          "1",
          "--max-tokens",
          std::to_string(endless_tokens)};
}

TEST(GenerateCommand, NamesAKilledStageOnEveryOther) {
  const SlowModel model(long_model);
  for (const int victim : {0, 1, 2}) {
    const Scratch folder;
    Process job(
        under_launcher(3, "echo $$ > pid$RANK; exec > out$RANK") + generate_command(model) + endless(),
        folder.path());
    ASSERT_TRUE(eventually([&] { return folder.read("out0").size() > 30; })) << job.err();
    ::kill(std::stoi(folder.read(fmt::format("pid{}", victim))), SIGKILL);
    // The launcher stops nobody, and the timeout is far beyond this wait.
    EXPECT_EQ(job.wait(), 1);
    for (const int rank : {(victim + 1) % 3, (victim + 2) % 3}) {
      EXPECT_TRUE(rank_said(job.err(), rank, {fmt::format("has lost stage {}", victim)})) << job.err();
    }
  }
}

TEST(GenerateCommand, WindsDownOnAnInterrupt) {
  const SlowModel model(long_model);
  for (const char* stages : {"1", "2"}) {
    Process job(generate_command(model) + endless() + Words{"--stages", stages});
    ASSERT_TRUE(eventually([&] { return job.out().size() > 30; })) << job.err();
    job.signal(SIGINT);
    EXPECT_EQ(job.wait(), 1);
    EXPECT_TRUE(has_text(job.out(), "==> prompt 2 <==") && job.out().ends_with('\n'));
    EXPECT_TRUE(has_text(job.err(), "interrupted") && !has_text(job.err(), "lost")) << job.err();
  }
}

TEST(GenerateCommand, EndsWhenItsOutputCannotBeWritten) {
  const SlowModel model(long_model);
  const Words command = generate_command(model) + endless() + Words{"--stages", "2"};
  Process closed(Words{"bash", "-c", R"(set -o pipefail; "$@" | head -c 40)", "bash"} + command);
  EXPECT_EQ(closed.wait(), 0) << closed.err();
  EXPECT_FALSE(has_text(closed.err(), "collectives:")) << closed.err();
  for (const std::string redirection : {"> /dev/full", ">&-"}) {
    Process failing(Words{"bash", "-c", R"(exec "$@" )" + redirection, "bash"} + command);
    EXPECT_EQ(failing.wait(), 1);
    EXPECT_TRUE(has_text(failing.err(), "cannot write to standard output")) << failing.err();
  }
}

/// An endless job that is under way, and the text that it has made for certain.
class EndlessJob {
 public:
  EndlessJob(int stages, const Words& flags, const Words& launcher = {})
      : process(launcher + generate_command(model_) + endless() + flags +
                    Words{"--stages", std::to_string(stages), "--logits", logits_},
                model_.folder()) {
    // --json prints nothing yet, but the logits show how far the second prompt has come.
    constexpr std::streamoff row_bytes = long_model.vocabulary_size * sizeof(float);
    EXPECT_TRUE(eventually([&] {
      float logit = 0;
      std::ifstream file(logits_, std::ios::binary);
      file.seekg(128 + (endless_tokens + sure_tokens) * row_bytes)
          .read(reinterpret_cast<char*>(&logit), sizeof logit);
      return logit != 0;
    })) << process.err();
  }

  /// The process that the command has started for a stage.
  int stage(int rank) const {
    const auto children = [](int pid) {
      std::ifstream list(fmt::format("/proc/{0}/task/{0}/children", pid));
      return std::vector<int>(std::istream_iterator<int>(list), {});
    };
    return children(children(process.pid()).at(0)).at(rank);
  }

  /// What the sequences would be after `tokens` each.
  nlohmann::json wanted(std::size_t tokens) const {
    Words flags = endless();
    flags.back() = std::to_string(tokens);
    return json_from(generate_command(model_) + flags)["sequences"];
  }

  void expect_json_so_far() {
    EXPECT_EQ(process.wait(), 1);
    const std::string out = process.out();
    const nlohmann::json found =
        nlohmann::json::parse(out.substr(out.starts_with("[0] ") ? 4 : 0), nullptr, false);
    ASSERT_TRUE(found.contains("sequences")) << out << process.err();
    for (const int index : {0, 1}) {
      const nlohmann::json& sequence = found["sequences"][index];
      ASSERT_GE(sequence["tokens"].size(), sure_tokens);
      nlohmann::json whole = wanted(sequence["tokens"].size())[index];
      whole["end"] = "interrupted";
      EXPECT_EQ(sequence.dump(), whole.dump());
    }
  }

  static constexpr std::size_t sure_tokens = 30;

 private:
  SlowModel model_{long_model};
  std::string logits_ = model_.folder() / "logits.npy";

 public:
  Process process;
};

TEST(GenerateCommand, PrintsItsJsonWhenToldToEnd) {
  for (const auto& [stages, signal] : {std::pair{1, SIGTERM}, {2, SIGTERM}, {1, SIGHUP}}) {
    EndlessJob job(stages, {"--json"});
    job.process.signal(signal);
    job.expect_json_so_far();
  }
}

TEST(GenerateCommand, PrintsItsJsonWhicheverStageDies) {
  for (const int victim : {0, 1}) {
    EndlessJob job(2, {"--json"});
    ::kill(job.stage(victim), SIGKILL);
    job.expect_json_so_far();
    EXPECT_TRUE(has_text(job.process.out(), R"("error":)"));
  }
}

TEST(GenerateCommand, PrintsItsJsonWhenAStageDiesUnderALauncher) {
  EndlessJob job(2, {"--json"}, {collectives_program(), "run", "-n", "2", "--"});
  ::kill(job.stage(1), SIGTERM);
  job.expect_json_so_far();
}

TEST(GenerateCommand, PrintsTheTextThatWaitedItsTurn) {
  for (const int stages : {1, 2}) {
    EndlessJob job(stages, {});
    ::kill(stages == 1 ? job.process.pid() : job.stage(0), stages == 1 ? SIGTERM : SIGKILL);
    EXPECT_EQ(job.process.wait(), 1);
    const std::string out = job.process.out();
    EXPECT_EQ(out.rfind("==> prompt 1 <=="), 0U);
    // The last character may be cut short.
    const std::string second = job.wanted(EndlessJob::sure_tokens)[1]["text"];
    EXPECT_TRUE(has_text(out, "\n==> prompt 2 <==\n" + second.substr(0, second.size() - 3))) << out;
  }
}

}  // namespace
}  // namespace collectives::detail
