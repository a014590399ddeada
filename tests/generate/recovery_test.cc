// A generation that loses ranks must give what an undisturbed one gives.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <ranges>

#include "generate/command.h"
#include "generate/generating.h"
#include "models/answer_stream.h"

namespace collectives::detail {
namespace {

TEST(Recovery, GoesOnFromAnyTokenUnderTheSameRules) {
  const test::SlowModel slow({.layers = 2, .context_length = 58});
  nlohmann::json rules{{"min_new_tokens", 6}, {"repetition_penalty", 1.5}, {"no_repeat_ngram_size", 2}};
  for (int token = 0; token < 280; ++token) {
    if (token % 4 == 0) rules["eos_token_id"].push_back(token);
    if (token % 2 == 1) rules["begin_suppress_tokens"].push_back(token);
  }
  test::write_file(slow.folder() / "generation_config.json", rules.dump());
  const LlamaFiles model(slow.folder());
  GroupCoordinator group = lone_rank();
  const compute::ComputeDevice cpu("cpu", {1});
  for (const double temperature : {0, 2}) {
    GenerationRequest request = mixed_request();
    request.ignores_end_tokens = false;
    request.sampling.temperature = temperature;
    request.batch_sequences = 2;
    const std::vector<Sequence> wanted = generate_on(group, model, request).report.sequences;
    for (std::size_t cut = 0; cut <= request.max_tokens; ++cut) {
      Answers answers;
      answers.sequences = wanted;
      for (Sequence& sequence : answers.sequences) {
        if (sequence.tokens.size() <= cut) continue;
        sequence.tokens.resize(cut);
        sequence.ending = Ending::none;
      }
      generate(group, model, cpu, plan_even_bytes(model, 1), request, &answers);
      for (std::size_t index = 0; index < wanted.size(); ++index) {
        EXPECT_EQ(answers.sequences[index].tokens, wanted[index].tokens) << "after " << cut;
        EXPECT_TRUE(answers.sequences[index].ending == wanted[index].ending) << "after " << cut;
      }
    }
  }
}

Words launcher_with(int ranks, const Words& flags) {
  return Words{collectives_program(), "run", "-n", std::to_string(ranks)} + flags + Words{"--"};
}

/// The running process that was started with this RANK, or 0.
int pid_of_rank(int ancestor, int rank) {
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", ancestor));
  for (int child = 0; children >> child;) {
    std::ifstream environment(fmt::format("/proc/{}/environ", child));
    for (std::string entry; std::getline(environment, entry, '\0');) {
      if (entry == fmt::format("RANK={}", rank)) return child;
    }
    if (const int found = pid_of_rank(child, rank)) return found;
  }
  return 0;
}

void signal_rank(const Process& job, int rank, int signal = SIGKILL) {
  const int pid = pid_of_rank(job.pid(), rank);
  ASSERT_GT(pid, 0) << job.err();
  ::kill(pid, signal);
}

/// It continues two prompts until it is interrupted, so a rank is always lost in mid-text.
class DisturbedJob {
 public:
  DisturbedJob(const Words& launcher, Words settings, const Words& flags)
      : settings_(std::move(settings)), process(launcher + command(most_tokens, logits_) + flags) {
    await_more_tokens();
  }

  /// Waits until the job has said `note`, and has gone on after it.
  void lose(int rank, const std::string& note, int signal = SIGKILL) {
    signal_rank(process, rank, signal);
    ASSERT_TRUE(eventually([&] { return has_text(process.err(), note); })) << process.err();
    await_more_tokens();
  }

  void interrupt() {
    process.signal(SIGINT);
    EXPECT_EQ(process.wait(), 1);
    EXPECT_TRUE(has_text(process.err(), "interrupted")) << process.err();
  }

  /// What the job has printed, and every logit, is the start of what one stage gives.
  void expect_unchanged(bool is_json = false) {
    const std::array counts{count_tokens(0), count_tokens(1)};
    const std::size_t longest = std::max(counts[0], counts[1]);
    const std::string path = model_.folder() / "wanted.npy";
    const nlohmann::json wanted = json_from(command(longest, path))["sequences"];
    const Tokenizer tokenizer(model_.folder());
    std::string text;
    for (const std::size_t index : {0, 1}) {
      Tokens tokens = wanted[index]["tokens"];
      tokens.resize(counts.at(index));
      text += fmt::format("{}==> prompt {} <==\n{}\n", index == 0 ? "" : "\n", index + 1,
                          decode_answer({&tokenizer}, tokens));
      EXPECT_TRUE(rows_of(logits_, index * most_tokens, tokens.size()) ==
                  rows_of(path, index * longest, tokens.size()));
      if (is_json) {
        EXPECT_EQ(nlohmann::json::parse(process.out())["sequences"][index]["tokens"], tokens);
      }
    }
    EXPECT_TRUE(is_json || process.out() == text) << process.out() << "\nis not\n" << text;
  }

 private:
  static constexpr std::size_t most_tokens = 250000;
  static constexpr std::size_t row_bytes = test::TinyModel{}.vocabulary_size * sizeof(float);

  Words command(std::size_t tokens, const std::string& logits) const {
    return generate_command(model_) + settings_ +
           Words{"--device", "cpu",          "--prompt",     "a",
                 "bcd",      "--ignore-eos", "--max-tokens", std::to_string(tokens),
                 "--logits", logits};
  }

  static std::string rows_of(const std::string& path, std::size_t first, std::size_t count) {
    std::string bytes(count * row_bytes, '\0');
    std::ifstream(path, std::ios::binary)
        .seekg(std::streamoff(128 + first * row_bytes))
        .read(bytes.data(), std::ssize(bytes));
    return bytes;
  }

  /// A row of logits is zero until its token has come.
  std::size_t count_tokens(std::size_t sequence) const {
    return *std::ranges::partition_point(
        std::views::iota(std::size_t{0}, most_tokens), [&](std::size_t token) {
          return rows_of(logits_, sequence * most_tokens + token, 1).find_first_not_of('\0') !=
                 std::string::npos;
        });
  }

  void await_more_tokens() {
    const std::size_t before = count_tokens(1);
    EXPECT_TRUE(eventually([&] { return count_tokens(1) > before + 10; })) << process.err();
  }

  test::SlowModel model_{{.layers = 3, .context_length = 1 << 18}};
  std::string logits_ = model_.folder() / "logits.npy";
  Words settings_;

 public:
  Process process;
};

TEST(Recovery, SurvivesTheLossOfOneStageAfterAnother) {
  DisturbedJob job(launcher_with(3, {"--keep-going"}), {"--repetition-penalty", "1.3"}, {"--json"});
  job.lose(1, "going on without rank 1, with 2 stages");
  job.lose(2, "with 1 stage");
  job.interrupt();
  job.expect_unchanged(/*is_json=*/true);
  EXPECT_EQ(nlohmann::json::parse(job.process.out())["lost_ranks"].dump(), "[1,2]");
}

TEST(Recovery, TakesInAReplacementWhileThereIsOne) {
  DisturbedJob job(launcher_with(2, {"--max-replacements", "1"}), {"--seed", "4"}, {});
  job.lose(1, "going on without rank 1, with 2 stages");
  EXPECT_TRUE(has_text(job.process.err(), "waiting for the launcher to replace rank 1\n"));
  job.lose(1, "with 1 stage");
  job.interrupt();
  job.expect_unchanged();
}

TEST(Recovery, DoesNotWaitForTooManyReplacementsOrForThoseOfALostHost) {
  const Words two_hosts{"sh", "-c", R"(COLLECTIVES_HOST_ID=$((RANK > 0)) exec "$@")", "sh"};
  for (const Words& launcher : {launcher_with(3, {"--max-replacements", "1"}),
                                launcher_with(3, {"--max-replacements", "2"}) + two_hosts}) {
    DisturbedJob job(launcher, {}, {});
    // Otherwise it could take part in the recovery from the other's loss.
    signal_rank(job.process, 2, SIGSTOP);
    signal_rank(job.process, 1);
    job.lose(2, "without ranks 1, 2, with 1 stage");
    job.interrupt();
    job.expect_unchanged();
  }
}

TEST(Recovery, IsRefusedUnderALauncherThatStopsTheSurvivors) {
  const test::SlowModel model({.layers = 2});
  Process job(launcher_with(2, {}) + generate_command(model) + Words{"--prompt", "a", "--keep-going"});
  EXPECT_EQ(job.wait(), 1);
  EXPECT_TRUE(has_text(job.err(), "use `collectives run --keep-going`")) << job.err();
}

TEST(Recovery, SurvivesTheFirstRankIfTheCommandStartedIt) {
  for (const bool is_json : {false, true}) {
    DisturbedJob job({}, {"--seed", "5"},
                     Words{"--stages", "3", "--keep-going"} + (is_json ? Words{"--json"} : Words{}));
    job.lose(0, "with 2 stages");
    job.lose(1, "with 1 stage");
    job.interrupt();
    job.expect_unchanged(is_json);
  }
}

TEST(Recovery, ReplacesAFirstRankThatIsStopped) {
  DisturbedJob job({"env", "COLLECTIVES_TIMEOUT=3"}, {}, {"--stages", "2", "--keep-going"});
  job.lose(0, "with 1 stage", SIGSTOP);
  job.interrupt();
  job.expect_unchanged();
}

TEST(Recovery, NamesALostFirstRankUnderALauncher) {
  DisturbedJob job(launcher_with(2, {"--keep-going"}), {}, {});
  signal_rank(job.process, 0);
  EXPECT_EQ(job.process.wait(), 1);
  EXPECT_TRUE(has_text(job.process.err(), "rank 0 is lost")) << job.process.err();
}

TEST(Recovery, KeepsTheRanksOfAStageTogetherWithASpare) {
  DisturbedJob job({}, {"--tensor-parallel", "2", "--seed", "6"}, {"--stages", "2", "--keep-going"});
  job.lose(3, "without rank 3, with 1 stage\n");
  job.lose(1, "without ranks 1, 3, with 1 stage\n");
  job.interrupt();
  job.expect_unchanged();
}

TEST(Recovery, SaysWhenAStageGetsFewerRanks) {
  DisturbedJob job({}, {}, {"--tensor-parallel", "2", "--keep-going"});
  job.lose(1, "--tensor-parallel is now 1, which rounds differently");
  job.interrupt();
}

TEST(Recovery, PrintsWhatThereIsIfTheModelNoLongerFits) {
  const Scratch folder;
  folder.write("meminfo", "MemTotal: 200 kB\nMemAvailable: 200 kB\n");
  const Words short_of_memory = {"unshare",
                                 "--map-root-user",
                                 "--mount",
                                 "sh",
                                 "-c",
                                 R"(mount --bind "$0" /proc/meminfo && exec "$@")",
                                 folder / "meminfo"};
  if (Process(short_of_memory + Words{"true"}).wait() != 0)
    GTEST_SKIP() << "this machine does not let a process have mounts of its own";
  DisturbedJob job(short_of_memory, {}, {"--stages", "2", "--keep-going"});
  signal_rank(job.process, 1);
  EXPECT_EQ(job.process.wait(), 1);
  EXPECT_TRUE(has_text(job.process.err(), "the model no longer fits: it takes 0.3 MB")) << job.process.err();
  job.expect_unchanged();
}

/// A job that reads from a pipe, and so waits for the test.
class RecoveryWithInput : public ::testing::Test {
 public:
  RecoveryWithInput() {
    EXPECT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
    test::write_file(model.folder() / "chat_template.jinja",
                     "{% for m in messages %}{{ m.content }};{% endfor %}");
  }

  void await_reader() {
    ASSERT_TRUE(eventually(
        [&] { return bool(writer = Fd(::open(pipe.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC))); }));
  }
  void type(const std::string& text) const {
    EXPECT_EQ(::write(writer.get(), text.data(), text.size()), std::ssize(text));
  }

  test::SlowModel model{{.context_length = 400}};
  Words command = generate_command(model) + Words{"--device", "cpu", "--max-tokens", "9", "--seed", "2"};
  std::string pipe = model.folder() / "pipe";
  Fd writer;
};

TEST_F(RecoveryWithInput, SurvivesALossBeforeTheModelIsLoaded) {
  Process job(launcher_with(3, {"--keep-going"}) + command + Words{"--prompt-file", pipe});
  await_reader();
  signal_rank(job, 2);
  type("hello");
  writer = {};
  Process calm(command + Words{"--prompt", "hello"});
  EXPECT_EQ(job.wait(), 0) << job.err();
  EXPECT_EQ(calm.wait(), 0);
  EXPECT_EQ(job.out(), calm.out());
}

TEST_F(RecoveryWithInput, KeepsAConversationOnHostsThatLackTheModel) {
  const Scratch elsewhere;
  const std::string setup =
      R"(export XDG_CACHE_HOME="$PWD/$RANK"; if [ $RANK = 0 ]; then cd "$0"; exec < pipe; fi; exec "$@")";
  Words relative = command;
  std::ranges::replace(relative, model.folder().string(), std::string("."));
  Process job(launcher_with(3, {"--keep-going"}) + Words{"sh", "-c", setup, model.folder()} + relative +
                  Words{"--chat", "--json"},
              elsewhere.path());
  await_reader();
  type("one\n");
  ASSERT_TRUE(eventually([&] { return has_text(job.err(), "cut short"); })) << job.err();
  signal_rank(job, 1);
  ASSERT_TRUE(eventually([&] { return has_text(job.err(), "with 2 stages"); })) << job.err();
  type("two\n");
  ASSERT_TRUE(eventually([&] { return job.err().find("cut short") != job.err().rfind("cut short"); }))
      << job.err();
  signal_rank(job, 2);
  type("three\n");
  writer = {};
  Process calm(command + Words{"--chat", "--json"}, "", "one\ntwo\nthree\n");
  ASSERT_EQ(job.wait(), 0) << job.err();
  ASSERT_EQ(calm.wait(), 0);
  EXPECT_TRUE(has_text(job.err(), "layers from the first host")) << job.err();
  EXPECT_EQ(nlohmann::json::parse(job.out())["sequences"].dump(),
            nlohmann::json::parse(calm.out())["sequences"].dump());
}

}  // namespace
}  // namespace collectives::detail
