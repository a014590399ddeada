// Tokenizers like Llama 2's and Mistral's. check_tokenizer.py compares trained ones with `tokenizers`.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "models/answer_stream.h"
#include "models/files/tokenizer.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

class ByteFallback : public ::testing::Test {
 public:
  using Ids = std::vector<std::int32_t>;
  /// The ids below these are the bytes.
  enum Token : std::int32_t { begin = 256, space, a, space_a, e_acute };

  /// In the older form of the file, with normalizers.
  static Tokenizer patched(std::string_view patch, std::string_view config = "{}",
                           std::string_view model = "{}") {
    std::string file = R"({"model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a"], "vocab": {)";
    for (int byte = 0; byte < 256; ++byte) file += fmt::format(R"("<0x{0:02X}>": {0}, )", byte);
    file += R"("<s>": 256, "▁": 257, "a": 258, "▁a": 259, "é": 260}},
      "added_tokens": [{"id": 256, "content": "<s>", "special": true}],
      "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
      "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})";
    const Scratch folder;
    test::write_file(folder / "tokenizer.json", file);
    test::patch_json(folder / "tokenizer.json", patch);
    test::write_file(folder / "tokenizer_config.json", config);
    test::write_file(folder / "config.json", model);
    return Tokenizer(folder.path());
  }
};

TEST_F(ByteFallback, EncodesInBothFormsOfTheFile) {
  EXPECT_EQ(patched("{}").encode(" aé€<s>a"),
            (Ids{space, space_a, e_acute, 0xE2, 0x82, 0xAC, begin, space_a}));
  EXPECT_EQ(patched("{}").encode(""), Ids{});
  const auto with_scheme = [](std::string_view scheme) {
    return patched(fmt::format(R"({{"normalizer": null, "pre_tokenizer":
      {{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "{}", "split": false}}}})",
                               scheme));
  };
  EXPECT_EQ(with_scheme("always").encode(" a<s>a"), (Ids{space_a, begin, space_a}));
  EXPECT_EQ(with_scheme("first").encode("a<s>a"), (Ids{space_a, begin, a}));
  EXPECT_EQ(with_scheme("never").encode("a a"), (Ids{a, space_a}));
}

TEST_F(ByteFallback, FollowsLlamasClassExceptInMistral) {
  const char* const llama = R"({"tokenizer_class": "LlamaTokenizer"})";
  EXPECT_EQ(patched("{}", llama).encode(" a<s>a"), (Ids{space_a, begin, a}));
  EXPECT_EQ(patched("{}", llama, R"({"model_type": "mistral"})").encode(" a<s>a"),
            (Ids{space, space_a, begin, space_a}));
  EXPECT_EQ(patched("{}", R"({"tokenizer_class": "LlamaTokenizer", "legacy": true})").encode("<s>a"),
            (Ids{begin, space_a}));
  expect_refusal([] { patched("{}", R"({"tokenizer_class": "GPT2Tokenizer"})"); }, {"model.byte_fallback"});
}

TEST_F(ByteFallback, KeepsTheSpaceOfAContinuation) {
  const Tokenizer tokenizer = patched("{}");
  const Ids ids = {begin, space_a, space_a};
  EXPECT_EQ(tokenizer.decode(ids, SpecialTokens::skip), " a a");
  EXPECT_EQ(tokenizer.decode(ids, SpecialTokens::skip, TextPlace::start), "a a");
}

TEST_F(ByteFallback, SkipsASpecialTokenThatTheNormalizerChanges) {
  const Tokenizer tokenizer =
      patched(R"({"added_tokens": [{"id": 256, "content": "<s>", "special": true, "normalized": true}]})");
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a <s>"), SpecialTokens::skip), " a");
}

TEST_F(ByteFallback, StreamsARunOfBytesWhenItEnds) {
  const Tokenizer tokenizer = patched("{}");
  TextStream stream(tokenizer, SpecialTokens::skip);
  std::string text;
  for (const std::int32_t token : Ids{a, 0xE2, begin, 0x82}) stream.push(token, text);
  EXPECT_EQ(text, "a");
  for (const std::int32_t token : Ids{0xAC, space_a, '\n', 0xE2, a, '\n'}) stream.push(token, text);
  stream.finish(text);
  EXPECT_EQ(text, "a€ a\uFFFD\uFFFDa\n");
}

TEST_F(ByteFallback, AStopStringEndsTheAnswerAtItsLastByte) {
  const Tokenizer tokenizer = patched("{}");
  const std::vector<std::string> stops = {"\n", "a€"};
  for (const Ids& tokens : {Ids{a, '\n'}, Ids{a, a, 0xE2, 0x82, 0xAC}}) {
    AnswerStream stream({&tokenizer, stops});
    std::string text;
    for (const std::int32_t token : tokens) {
      EXPECT_FALSE(stream.has_stopped());
      stream.push(token, text);
    }
    EXPECT_TRUE(stream.has_stopped());
    EXPECT_EQ(text, "a");
  }
}

TEST_F(ByteFallback, RefusesOtherOptions) {
  std::string steps = R"({"type": "NFC"})";
  for (int more = 0; more < 32; ++more) steps += R"(, {"type": "NFC"})";
  expect_refusal([&] { patched(R"({"normalizer": {"normalizers": [)" + steps + "]}}"); }, {"32 steps"});
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"({"model": {"vocab": {"<0x0A>": null}}})", "byte_fallback needs <0x0A>"},
           {R"({"normalizer": {"normalizers": [{"type": "Replace", "pattern": {"Regex": " +"}}]}})",
            "pattern.Regex"},
           {R"({"normalizer": {"normalizers": [{"type": "Replace", "pattern": {"String": ""}}]}})",
            "pattern.String"},
           {R"({"normalizer": {"normalizers": [{"type": "Prepend", "prepend": ""}]}})", "one character"},
           {R"({"pre_tokenizer": {"type": "Digits"}})", "only one Metaspace"},
           {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": false}})",
            "add_prefix_space is false"},
           {R"({"decoder": null})", "decoder is missing"},
           {R"({"decoder": {"decoders": [{"type": "Fuse"}, {"type": "Fuse"}, {"type": "Fuse"}]}})",
            "decoders[0].type"},
       }) {
    expect_refusal([&] { patched(bad.input); }, {"tokenizer.json: ", bad.complaint});
  }
}

}  // namespace
}  // namespace collectives::detail
