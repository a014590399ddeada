// generation_config.json, as `collectives generate` applies it. check_model.py compares with transformers.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "generate/command.h"

namespace collectives::detail {
namespace {

class Decoding : public ::testing::Test {
 public:
  using Ids = std::vector<std::int32_t>;

  nlohmann::json sequences(const std::string& config, const Words& flags) const {
    test::write_file(model.folder() / "generation_config.json", config);
    return json_from(generate_command(model) + Words{"--device", "cpu", "--max-tokens", "12"} +
                     flags)["sequences"];
  }
  Ids tokens(const std::string& config, const Words& flags = {}) const {
    return sequences(config, Words{"--prompt", "hi"} + flags)[0]["tokens"];
  }

  test::SlowModel model{{.tied_embeddings = false, .layers = 2}};
};

TEST_F(Decoding, PenalisesThePromptAndTheNewTokens) {
  // The first prompt takes two chunks, and the last ones reuse the slots of others.
  Words flags = {"--stages", "2", "--micro-batches", "1", "--prompt", std::string(100, 'x') + "abcdefgh"};
  for (char letter = 'A'; letter < 'A' + 33; ++letter) flags.emplace_back(2, letter);
  const nlohmann::json made = sequences(R"({"repetition_penalty": 3})", flags);
  for (const nlohmann::json& sequence : {made.front(), made.back()}) {
    Ids all = sequence["prompt_tokens"];
    const Ids added = sequence["tokens"];
    std::size_t length = all.size();
    all.insert(all.end(), added.begin(), added.end());
    for (auto logits = model.logits(all); length < all.size(); ++length) {
      std::vector<double>& row = logits[length - 1];
      for (const std::int32_t token : std::set(all.data(), all.data() + length)) {
        row[token] *= row[token] < 0 ? 3 : 1. / 3;
      }
      EXPECT_EQ(all[length], std::ranges::max_element(row) - row.begin()) << length;
    }
  }
  const nlohmann::json plain = sequences("{}", flags);
  EXPECT_TRUE(made.front() != plain.front() && made.back() != plain.back());
  EXPECT_TRUE(sequences(R"({"repetition_penalty": 3})", flags + Words{"--repetition-penalty", "1"}) == plain);
}

TEST_F(Decoding, RepeatsNoNgram) {
  const auto repeats_a_pair = [&](const char* config) {
    const Ids made = sequences(config, {"--prompt", "hi", "--repetition-penalty", "0.2"})[0]["tokens"];
    std::set<Ids> pairs;
    for (std::size_t at = 1; at < made.size(); ++at) pairs.insert({made[at - 1], made[at]});
    return pairs.size() + 1 < made.size();
  };
  EXPECT_TRUE(repeats_a_pair("{}"));
  EXPECT_FALSE(repeats_a_pair(R"({"no_repeat_ngram_size": 2})"));
}

TEST_F(Decoding, BansTokensWhereTheSettingsSay) {
  const Ids plain = tokens("{}");
  ASSERT_EQ(std::set(plain.begin(), plain.begin() + 4).size(), 4U);
  const auto unchanged = [&](const std::string& settings) {
    const Ids made = tokens("{" + settings + "}");
    return std::ranges::mismatch(made, plain).in1 - made.begin();
  };
  EXPECT_EQ(unchanged(fmt::format(R"("suppress_tokens": [{}])", plain[2])), 2);
  EXPECT_EQ(unchanged(fmt::format(R"("begin_suppress_tokens": [{}])", plain[0])), 0);
  EXPECT_EQ(unchanged(fmt::format(R"("begin_suppress_tokens": [{}])", plain[1])), 12);
  EXPECT_EQ(
      unchanged(fmt::format(R"("bad_words_ids": [[{0}, {1}], [{1}, {2}]])", plain[0], plain[2], plain[3])),
      3);
  // The prompt has 3 tokens. The third new one is either banned, or ends the sequence.
  const std::string end = fmt::format(R"("eos_token_id": {}, )", plain[2]);
  EXPECT_EQ(unchanged(end + R"("min_new_tokens": 3)"), 2);
  EXPECT_EQ(unchanged(end + R"("min_new_tokens": 2)"), 3);
  EXPECT_EQ(unchanged(end + R"("min_length": 6)"), 2);
  EXPECT_EQ(unchanged(end + R"("min_length": 5)"), 3);
}

TEST_F(Decoding, SamplesWithTheModelsSettingsWhereNoFlagIsGiven) {
  const char* const config = R"({"do_sample": true, "temperature": 2, "top_k": 20, "top_p": 0.7})";
  const Ids greedy = tokens("{}");
  EXPECT_EQ(tokens(config), greedy);
  EXPECT_EQ(tokens(config, {"--seed", "1"}),
            tokens("{}", {"--seed", "1", "--temperature", "2", "--top-k", "20", "--top-p", "0.7"}));
  EXPECT_EQ(tokens(config, {"--temperature", "1", "--top-k", "0", "--top-p", "1"}),
            tokens("{}", {"--seed", "0"}));
  EXPECT_EQ(tokens(R"({"min_p": 1})", {"--seed", "1"}), greedy);

  EXPECT_EQ(tokens(R"({"typical_p": 0.5})"), greedy);
  Process job(generate_command(model) + Words{"--prompt", "hi", "--seed", "1"});
  EXPECT_EQ(job.wait(), 2);
  EXPECT_TRUE(has_text(job.err(), "generation_config.json: typical_p")) << job.err();
}

}  // namespace
}  // namespace collectives::detail
