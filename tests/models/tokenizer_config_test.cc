// The files beside tokenizer.json. check_tokenizer_config.py compares many more of them with transformers.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>

#include "models/files/tokenizer.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

class TokenizerFiles : public ::testing::Test {
 public:
  using Ids = std::vector<std::int32_t>;

  /// The tiny model's tokenizer, whose ids end at 271, with these files written or patched.
  static Tokenizer with(const std::map<std::string, std::string>& files) {
    const Scratch folder;
    test::write_tiny_model(folder.path(), {.layers = 0, .hidden_size = 2});
    for (const auto& [name, content] : files) {
      (std::filesystem::exists(folder / name) ? test::patch_json : test::write_file)(folder / name, content);
    }
    return Tokenizer(folder.path());
  }
  static Tokenizer configured(std::string_view config) {
    return with({{"tokenizer_config.json", std::string(config)}});
  }
  static Ids ids(const Tokenizer& tokenizer, std::string_view text) {
    return tokenizer.encode(text, SpecialTokens::skip);
  }
};

TEST_F(TokenizerFiles, NeitherPadsNorTruncates) {
  const Tokenizer tokenizer = with({{"tokenizer.json", R"({
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": {"strategy": {"Fixed": 8}, "direction": "Left", "pad_id": 271, "pad_token": "<|end|>"}})"}});
  EXPECT_EQ(ids(tokenizer, "xyz"), (Ids{'x', 'y', 'z'}));
}

TEST_F(TokenizerFiles, AddsTheTokensOfTheConfigInTheOrderOfTheirIds) {
  const Tokenizer tokenizer = configured(R"({"added_tokens_decoder": {
    "273": {"content": "<b>", "special": true, "lstrip": true}, "272": {"content": "<a>"},
    "271": {"content": "<|end|>", "special": true, "rstrip": true}},
    "additional_special_tokens": ["<e>", "<a>"], "image_token": "<d>",
    "pad_token": {"__type": "AddedToken", "content": "<c>"}})");
  const Ids all = {272, 273, 274, 275, 276, 271, 'x', 270};
  EXPECT_EQ(ids(tokenizer, "<a> <b><c><d><e><|end|> x<|begin|>"), all);
  EXPECT_EQ(tokenizer.decode(all, SpecialTokens::skip), "<a>x");
}

TEST_F(TokenizerFiles, ReadsTheOlderFilesUnlessTheConfigListsTokens) {
  std::map<std::string, std::string> files = {
      {"added_tokens.json", R"({"<b>": 273, "<a>": 272})"},
      {"special_tokens_map.json", R"({"pad_token": "<b>", "additional_special_tokens": ["<c>"]})"}};
  EXPECT_EQ(ids(with(files), "<a><b><c>"), (Ids{272, 273, 274}));
  EXPECT_EQ(with(files).decode(Ids{272, 273, 274}, SpecialTokens::skip), "<a>");
  files["tokenizer_config.json"] = R"({"added_tokens_decoder": {}})";
  EXPECT_EQ(ids(with(files), "<a>"), (Ids{'<', 'a', '>'}));
}

TEST_F(TokenizerFiles, AddsAPrefixSpaceWhereTheClassDoes) {
  const auto spaced = [](std::string_view name) {
    return configured(fmt::format(R"({{"add_prefix_space": true, "tokenizer_class": "{}"}})", name));
  };
  EXPECT_EQ(ids(spaced("GPT2Tokenizer"), "x1<|end|>y"), (Ids{' ', 'x', '1', 271, ' ', 'y'}));
  EXPECT_EQ(ids(spaced("Qwen2TokenizerFast"), "x1"), (Ids{' ', 'x', ' ', '1'}));
  EXPECT_EQ(ids(spaced("PreTrainedTokenizerFast"), "x1"), (Ids{'x', '1'}));
}

TEST_F(TokenizerFiles, SplitsSpecialTokensIfTold) {
  const Tokenizer tokenizer = configured(R"({"split_special_tokens": true, "eos_token": "<s>",
                                             "added_tokens_decoder": {"272": {"content": "<a>"}}})");
  EXPECT_EQ(tokenizer.encode("<s><a>"), (Ids{test::tiny_begin_token, '<', 's', '>', 272}));
}

TEST_F(TokenizerFiles, RefusesOtherSettingsByName) {
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"({"tokenizer_class": "BertTokenizer"})", R"(tokenizer_class is "BertTokenizer")"},
           {R"({"auto_map": {"AutoTokenizer": ["own.Own", null]}})", "auto_map"},
           {R"({"fast_tokenizer_files": ["tokenizer.4.0.json"]})", "fast_tokenizer_files"},
           {R"({"clean_up_tokenization_spaces": true,
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": true})",
            "corrupt_output is true"},
           {R"({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": "true"})", "add_prefix_space"},
           {R"({"added_tokens_decoder": {"x": {"content": "<a>"}}})", "added_tokens_decoder.x"},
           {R"({"eos_token": 2})", "eos_token is 2"},
       }) {
    expect_refusal([&] { configured(bad.input); }, {"tokenizer_config.json: ", bad.complaint});
  }
}

}  // namespace
}  // namespace collectives::detail
