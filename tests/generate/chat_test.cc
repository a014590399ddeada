// --chat, --system, --stop and the progress of `collectives generate`.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/fd.h"
#include "generate/command.h"
#include "models/answer_stream.h"

namespace collectives::detail {
namespace {

/// A tiny model that writes only the letters from a to z, each as a token.
class Chat : public ::testing::Test {
 public:
  Chat() {
    allow_only('a', 'z');
    use_template(
        "<|begin|>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}");
  }

  void use_template(std::string_view source) const {
    test::write_file(model.folder() / "chat_template.jinja", source);
  }

  void allow_only(int first, int last, nlohmann::json settings = {}) const {
    for (int token = 0; token < static_cast<int>(test::TinyModel{}.vocabulary_size); ++token) {
      if (token < first || token > last) settings["suppress_tokens"].push_back(token);
    }
    test::write_file(model.folder() / "generation_config.json", settings.dump());
  }

  Words command(const Words& flags) const {
    return generate_command(model) + Words{"--device", "cpu", "--max-tokens", "12"} + flags;
  }

  nlohmann::json converse(const Words& flags, const std::string& input) const {
    Process job(command(flags + Words{"--chat", "--json"}), "", input);
    EXPECT_EQ(job.wait(), 0) << job.err();
    return nlohmann::json::parse(job.out());
  }

  std::string prompt_of(const nlohmann::json& sequence) const {
    return Tokenizer(model.folder())
        .decode(sequence["prompt_tokens"].get<std::vector<std::int32_t>>(), SpecialTokens::keep);
  }

  /// Each turn must be what a new job, with nothing cached, adds to that turn's prompt.
  void expect_fresh_answers(const nlohmann::json& turns, const Words& flags) const {
    for (const auto& turn : turns) {
      const std::string prompt = prompt_of(turn).substr(std::string_view("<|begin|>").size());
      EXPECT_EQ(json_from(command(flags + Words{"--prompt", prompt}))["sequences"][0].dump(), turn.dump());
    }
  }

  test::SlowModel model{{.context_length = 400}};
};

class PseudoTerminal {
 public:
  PseudoTerminal() : master_(::posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC)) {
    EXPECT_EQ(::unlockpt(master_.get()), 0);
  }

  /// The start of a command whose descriptors are redirected to it, such as with "2>".
  Words redirect(const std::string& redirection) const {
    return {"sh", "-c", R"(exec "$@" )" + redirection + ::ptsname(master_.get()), "sh"};
  }
  void type(const std::string& text) const {
    EXPECT_EQ(::write(master_.get(), text.data(), text.size()), std::ssize(text));
  }
  const std::string& shown() {
    for (char letter = 0; ::read(master_.get(), &letter, 1) == 1;) shown_ += letter;
    return shown_;
  }

 private:
  Fd master_;
  std::string shown_;
};

TEST_F(Chat, AppliesTheTemplateToEachPromptWithOneBeginToken) {
  for (const char* stages : {"1", "2"}) {
    const nlohmann::json sequences = json_from(
        command({"--system", "-[x,y]", "--prompt", "{{ 7*7 }}", "b", "--stages", stages}))["sequences"];
    EXPECT_EQ(prompt_of(sequences[0]), "<|begin|>s:-[x,y]<|end|>u:{{ 7*7 }}<|end|>a:");
    EXPECT_EQ(prompt_of(sequences[1]), "<|begin|>s:-[x,y]<|end|>u:b<|end|>a:");
  }
}

TEST_F(Chat, ConversesWithoutComputingATokenTwice) {
  const Words sampling = {"--seed", "3", "--repetition-penalty", "1.5"};
  const nlohmann::json report = converse(sampling, "one\ntwo\nthree\n");
  const nlohmann::json& turns = report["sequences"];
  ASSERT_EQ(turns.size(), 3U);
  const Words texts = {turns[0]["text"], turns[1]["text"], turns[2]["text"]};
  EXPECT_EQ(prompt_of(turns[1]), "<|begin|>u:one<|end|>a:" + texts[0] + "<|end|>u:two<|end|>a:");
  expect_fresh_answers(turns, sampling);
  EXPECT_LT(report["prompt"]["tokens"], turns[2]["prompt_tokens"].size());

  Process staged(command(sampling + Words{"--chat", "--stages", "3"}), "", "\uFEFFone\r\n \r\ntwo\rthree");
  EXPECT_EQ(staged.wait(), 0) << staged.err();
  EXPECT_EQ(staged.out(), texts[0] + '\n' + texts[1] + '\n' + texts[2] + '\n');
  EXPECT_TRUE(has_text(staged.err(), "cut short by --max-tokens 12")) << staged.err();
}

TEST_F(Chat, RecomputesWhatTheTemplateRewrites) {
  use_template("<|begin|>same{{ messages[-1].content }}");
  const nlohmann::json turns = converse({"--stages", "2", "--seed", "1"}, "a long one\nb\nb\n")["sequences"];
  ASSERT_EQ(turns.size(), 3U);
  expect_fresh_answers(turns, {"--seed", "1"});
}

TEST_F(Chat, CountsTheLeastNewTokensFromEachTurn) {
  allow_only('a', 'b', {{"eos_token_id", 'a'}, {"min_new_tokens", 3}});
  const Words sampling = {"--temperature", "100"};
  const nlohmann::json turns = converse(sampling, "1\n2\n3\n4\n")["sequences"];
  ASSERT_EQ(turns.size(), 4U);
  for (const auto& turn : turns) EXPECT_GT(turn["tokens"].size(), 3U);
}

TEST_F(Chat, EndsAnAnswerAtTheEndOfATurn) {
  allow_only(test::tiny_begin_token, test::tiny_begin_token);
  const auto ending = [&](const Words& flags) {
    return json_from(command(flags + Words{"--prompt", "a"}))["sequences"][0]["end"].get<std::string>();
  };
  EXPECT_EQ(ending({"--chat"}), "max_tokens");
  EXPECT_EQ(ending({"--stop", "<|begin|>"}), "stop_string");
  use_template("{% for m in messages %}{{ m.content }} <|begin|>{% endfor %}");
  EXPECT_EQ(ending({"--chat"}), "end_token");
  EXPECT_EQ(ending({"--chat", "--ignore-eos"}), "max_tokens");
  EXPECT_EQ(ending({}), "max_tokens");
  use_template("a");
  test::write_file(model.folder() / "tokenizer_config.json", R"({"eos_token": "<|begin|>"})");
  EXPECT_EQ(ending({"--chat"}), "end_token");
}

TEST_F(Chat, SaysWhenTheContextIsFull) {
  for (const char* stages : {"1", "2"}) {
    Process job(command({"--chat", "--stages", stages}), "", std::string(390, 'x') + "\nmore\n");
    EXPECT_EQ(job.wait(), 2);
    EXPECT_EQ(job.out().size(), 6U) << "five letters and a line end";
    EXPECT_TRUE(has_text(job.err(), "context of 400 tokens is full")) << job.err();
    EXPECT_TRUE(has_text(job.err(), "message 2: the context is full")) << job.err();
  }
}

TEST_F(Chat, WaitsAtATerminalBeyondTheTimeoutAndDropsABadMessage) {
  const PseudoTerminal terminal;
  Process job(terminal.redirect("<") + Words{"env", "COLLECTIVES_TIMEOUT=2"} +
              command({"--chat", "--stages", "2"}));
  ASSERT_TRUE(eventually([&] { return job.err().ends_with("> "); })) << job.err();
  std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  terminal.type(std::string(500, 'x') + "\nhi\n\x04");
  EXPECT_EQ(job.wait(), 0) << job.err();
  EXPECT_TRUE(has_text(job.err(), "dropped: the context is full")) << job.err();
  EXPECT_EQ(job.out(), converse({}, "hi")["sequences"][0]["text"].get<std::string>() + '\n');
}

TEST_F(Chat, EndsWhileItWaitsForAMessage) {
  for (const bool loses_stage : {false, true}) {
    const PseudoTerminal terminal;
    const Scratch folder;
    Process job(terminal.redirect("<") + (loses_stage ? under_launcher(2, "echo $$ > pid$RANK") : Words{}) +
                    command({"--chat", "--stages", "2", "--json"}),
                folder.path());
    terminal.type("hi\n");
    ASSERT_TRUE(eventually([&] { return has_text(job.err(), "cut short"); })) << job.err();
    loses_stage ? (void)::kill(std::stoi(folder.read("pid1")), SIGKILL) : job.signal(SIGINT);
    EXPECT_EQ(job.wait(), 1);
    EXPECT_TRUE(has_text(job.err(), loses_stage ? "has lost stage 1" : "interrupted")) << job.err();
    EXPECT_TRUE(has_text(job.out(), R"("end":"max_tokens")")) << job.out();
  }
}

TEST_F(Chat, IsSuggestedWhenAChatModelAddsNothing) {
  const auto suggests = [&](const Words& flags) {
    Process job(command(flags + Words{"--prompt", "Why?"}));
    EXPECT_EQ(job.wait(), 0) << job.err();
    return has_text(job.err(), "give --chat");
  };
  EXPECT_FALSE(suggests({}));
  allow_only(test::tiny_end_token, test::tiny_end_token, {{"eos_token_id", test::tiny_end_token}});
  EXPECT_FALSE(suggests({"--chat"}));
  use_template("{% a broken template matters only with --chat");
  EXPECT_TRUE(suggests({}));
  std::filesystem::remove(model.folder() / "chat_template.jinja");
  EXPECT_FALSE(suggests({}));
}

TEST_F(Chat, RefusesBadFlagsAndMessages) {
  const auto expect_complaint = [&](const Words& flags, const std::string& input, const char* complaint) {
    Process job(command(flags), "", input);
    EXPECT_EQ(job.wait(), 2);
    EXPECT_TRUE(has_text(job.err(), complaint)) << job.err();
  };
  expect_complaint({"--chat", "--stop", ""}, "", "--stop is empty");
  expect_complaint({"--chat", "--stop", "\xC3"}, "", "--stop is not valid UTF-8");
  expect_complaint({"--chat", "--stop"}, "", "--stop needs a text");
  expect_complaint({"--system", "a", "--system=b"}, "", "--system is given 2 times");
  expect_complaint({"--system", "\xFF"}, "", "the system message is not valid UTF-8");
  expect_complaint({"--chat", "--logits", "file"}, "", "--logits needs a prompt");
  expect_complaint({"--chat"}, "a\nb\xFF\n", "message 2: the user message is not valid UTF-8: byte 1");
  expect_complaint({"--chat"}, std::string("a\0\n\0", 4), "save it as UTF-8");
  use_template("{{ raise_exception('no system role') }}");
  expect_complaint({"--system", "a", "--stages", "2"}, "", "no system role");
}

TEST_F(Chat, StopsEachSequenceOfABatchBeforeItsStopString) {
  const Words flags = {"--seed", "1", "--temperature", "9", "--prompt", "x", "y", "z"};
  const nlohmann::json whole = json_from(command(flags))["sequences"];
  const Words texts = {whole[0]["text"], whole[1]["text"], whole[2]["text"]};
  const Words stops = {"--stop", texts[0].substr(5, 4), "--stop",   "---",
                       "--stop", texts[2].substr(2, 3), "--stages", "2"};

  const nlohmann::json cut = json_from(command(flags + stops))["sequences"];
  EXPECT_EQ(cut[0]["text"].get<std::string>(), texts[0].substr(0, 5));
  EXPECT_EQ(cut[0]["end"].get<std::string>(), "stop_string");
  EXPECT_EQ(cut[0]["tokens"].size(), 9U);
  EXPECT_EQ(cut[1].dump(), whole[1].dump());
  Process job(command(flags + stops));
  EXPECT_EQ(job.wait(), 0) << job.err();
  EXPECT_EQ(job.out(), fmt::format("==> prompt 1 <==\n{}\n\n==> prompt 2 <==\n{}\n\n==> prompt 3 <==\n{}\n",
                                   texts[0].substr(0, 5), texts[1], texts[2].substr(0, 2)));
}

TEST_F(Chat, KeepsAStopStringOutOfTheConversation) {
  const std::string first = converse({"--seed", "1"}, "a\n")["sequences"][0]["text"];
  const nlohmann::json turns = converse({"--seed", "1", "--stop", first.substr(3, 5)}, "a\nb\n")["sequences"];
  EXPECT_EQ(prompt_of(turns[1]), "<|begin|>u:a<|end|>a:" + first.substr(0, 3) + "<|end|>u:b<|end|>a:");
  expect_fresh_answers(turns, {"--seed", "1", "--stop", first.substr(3, 5)});
}

TEST_F(Chat, HoldsBackOnlyWhatMayBeAStopString) {
  const Tokenizer tokenizer(model.folder());
  const Words stops = {"aab", "é!"};
  // What has been given after each byte, and at the end.
  const auto steps = [&](std::string_view bytes) {
    AnswerStream stream({&tokenizer, stops});
    std::string text;
    for (const char byte : bytes) {
      stream.push(static_cast<unsigned char>(byte), text);
      text += '|';
    }
    stream.finish(text);
    return text;
  };
  EXPECT_EQ(steps("xaaabz"), "x|||a|||");
  EXPECT_EQ(steps("aacaa"), "||aac|||aa");
  EXPECT_EQ(steps("éé!x"), "|||é|||");
}

TEST_F(Chat, ShowsTheProgressOfALongPromptOnlyOnATerminal) {
  const Words flags = {"--stages", "2", "--prompt", std::string(299, 'x')};
  PseudoTerminal terminal;
  Process shown(terminal.redirect("2>") + command(flags));
  EXPECT_EQ(shown.wait(), 0);
  EXPECT_TRUE(eventually([&] { return has_text(terminal.shown(), " \rprompt: 300 tokens"); }));
  EXPECT_TRUE(has_text(terminal.shown(), "\rprompt [##########------] 192 of 300 tokens\r"))
      << terminal.shown();
  Process logged(command(flags));
  EXPECT_EQ(logged.wait(), 0);
  EXPECT_TRUE(logged.err().starts_with("prompt: 300 tokens")) << logged.err();
}

}  // namespace
}  // namespace collectives::detail
