// check_tokenizer.py compares with the `tokenizers` package at length. These need no download.
#include "models/files/tokenizer.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "base/hash.h"
#include "models/files/unicode.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

using Ids = std::vector<std::int32_t>;
using Style = test::TinyModel::Style;

// What the tiny model's merges give.
enum Merged : std::int32_t {
  he = 257,
  space_the = 258,
  hello = 263,
  e_acute = 266,
  twelve = 267,
  aa = 268,
  aaaa = 269
};

Tokenizer tiny_tokenizer(Style style, std::string_view patch = "{}") {
  const Scratch folder;
  test::write_tiny_model(folder.path(), {.style = style, .layers = 0, .hidden_size = 2});
  // Patching also sorts the keys, which puts the merges before the vocabulary.
  test::patch_json(folder / "tokenizer.json", patch);
  return Tokenizer(folder.path());
}

void expect_ids(const Tokenizer& tokenizer, std::string_view text, const Ids& ids) {
  EXPECT_EQ(tokenizer.encode(text, SpecialTokens::skip), ids) << text;
}

std::string added_token(int id, std::string_view content, std::string_view flag) {
  std::string json = fmt::format(R"({{"id": {}, "content": "{}")", id, content);
  for (const std::string_view name : {"single_word", "lstrip", "rstrip", "normalized", "special"}) {
    json += fmt::format(R"(, "{}": {})", name, name == flag);
  }
  return json + "}";
}

TEST(Tokenizer, SplitsAndMergesInEachStyle) {
  const Tokenizer llama = tiny_tokenizer(Style::llama);
  EXPECT_EQ(llama.size(), 272U);
  EXPECT_EQ(llama.encode("hello the<|end|>"),
            (Ids{test::tiny_begin_token, hello, space_the, test::tiny_end_token}));
  expect_ids(llama, "", {});
  expect_ids(llama, "121212", {twelve, '1', '2', twelve});
  expect_ids(llama, "aaaaaaa", {aaaa, aa, 'a'});
  expect_ids(llama, "e\u0301", {'e', 0xCC, 0x81});

  const Tokenizer qwen = tiny_tokenizer(Style::qwen2);
  EXPECT_EQ(qwen.encode("e\u030112"), (Ids{e_acute, '1', '2'}));

  const Tokenizer digits = tiny_tokenizer(Style::llama, R"({"pre_tokenizer": {"pretokenizers": [
    {"type": "Digits", "individual_digits": false}, {"type": "ByteLevel", "add_prefix_space": true}]}})");
  expect_ids(digits, "the12", {space_the, ' ', twelve});
}

TEST(Tokenizer, TakesAWholeWordOnlyWithIgnoreMerges) {
  const char* const few_merges = R"({"model": {"merges": [["h", "e"]]}})";
  expect_ids(tiny_tokenizer(Style::llama, few_merges), "hello", {hello});
  expect_ids(tiny_tokenizer(Style::qwen2, few_merges), "hello", {he, 'l', 'l', 'o'});
}

TEST(Tokenizer, FollowsTheFlagsOfAddedTokens) {
  const Tokenizer tokenizer = tiny_tokenizer(
      Style::qwen2,
      fmt::format(R"({{"added_tokens": [{}, {}, {}, {}, {}]}})", added_token(270, "<l>", "lstrip"),
                  added_token(271, "<r>", "rstrip"), added_token(272, "xy", "single_word"),
                  added_token(273, "qé", "normalized"), added_token(274, "<l>>", "special")));
  expect_ids(tokenizer, "x \u3000<l> <r>\n z<l>>", {'x', 270, ' ', 271, 'z', 274});
  expect_ids(tokenizer, "xy.xyz éxy", {272, '.', 'x', 'y', 'z', ' ', e_acute, 'x', 'y'});
  expect_ids(tokenizer, "qe\u0301", {273});
  const Ids ids = {270, 274, 279, -1, 'a'};
  EXPECT_EQ(tokenizer.decode(ids, SpecialTokens::keep), "<l><l>>a");
  EXPECT_EQ(tokenizer.decode(ids, SpecialTokens::skip), "<l>a");
}

/// The text with a space added to each part that the pre-tokenizer's `step` makes.
std::string parts_by_step(std::string_view step, std::string_view text) {
  const Tokenizer tokenizer =
      tiny_tokenizer(Style::llama, fmt::format(R"({{"pre_tokenizer": {{"pretokenizers":
      [{}, {{"type": "ByteLevel", "add_prefix_space": true, "use_regex": false}}]}}}})",
                                               step));
  return tokenizer.decode(tokenizer.encode(text), SpecialTokens::skip);
}

std::string parts_by_pattern(std::string_view pattern, std::string_view text) {
  return parts_by_step(
      fmt::format(R"({{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": "{}"}}}})", pattern),
      text);
}

TEST(Tokenizer, KnowsTheLettersAndDigitsOfUnicode16) {
  EXPECT_EQ(parts_by_pattern(R"(\\p{L}+|[^\\p{L}\\p{N}]+)", "x\U00031350.\U00011F50"),
            " x\U00031350 . \U00011F50");
  EXPECT_EQ(parts_by_step(R"({"type": "Digits", "individual_digits": false})", "x1\U00011F50"),
            " x 1\U00011F50");
}

TEST(Tokenizer, ReadsPatternsAsOnigurumaDoes) {
  EXPECT_EQ(parts_by_pattern(R"(\\h+)", "xf0g"), " x f0 g");
  EXPECT_EQ(parts_by_pattern(R"([\\p{L}&&[^\\p{Han}]]+)", "ab日本c"), " ab 日本 c");
  EXPECT_EQ(parts_by_pattern("a{1,2}+", "aaab"), " aaa b");
  EXPECT_EQ(parts_by_pattern("a*", "éaabc"), " é aa b c");
}

TEST(Tokenizer, RefusesBrokenPatternsAndEndlessSearches) {
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {"(a", "parenthesis"}, {R"(\\p{Novel})", "{Novel}"}, {R"(a\\)", "escape"}}) {
    expect_refusal([&] { parts_by_pattern(bad.input, "a"); },
                   {"pre_tokenizer.pretokenizers[0].pattern.Regex", bad.complaint});
  }
  expect_refusal([] { parts_by_pattern("(a|aa)+$", std::string(80, 'a') + "b"); },
                 {"cannot split this text"});
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = tiny_tokenizer(Style::llama);
  for (const char* text :
       {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xE0\x9F\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"}) {
    expect_refusal([&] { tokenizer.encode(text); }, {"not valid UTF-8: byte 2"});
  }
}

// In quadratic time each of these would take minutes.
TEST(Tokenizer, HandlesVeryLongWords) {
  const Tokenizer tokenizer = tiny_tokenizer(Style::qwen2);
  expect_ids(tokenizer, std::string(600'000, 'a'), Ids(150'000, aaaa));
  std::string marks;
  for (int count = 0; count < 150'000; ++count) marks += "\u0301\u0323";
  EXPECT_EQ(tokenizer.encode(marks).size(), marks.size());
}

TEST(Tokenizer, ComposesAsUnicodeSays) {
  EXPECT_EQ(to_nfc("d\u0307\u0323 \u212B \u0958 \u1112\u1161\u11AB \uAC00\u11A7"),
            "\u1E0D\u0307 \u00C5 \u0915\u093C \uD55C \uAC00\u11A7");
}

TEST(TextStream, HoldsBackHalfACharacterAndReplacesBrokenOnes) {
  const Tokenizer tokenizer = tiny_tokenizer(Style::llama);
  TextStream stream(tokenizer, SpecialTokens::skip);
  std::string text;
  for (const std::int32_t token : {0xE2, test::tiny_end_token, 0x82}) stream.push(token, text);
  EXPECT_EQ(text, "");
  for (const std::int32_t token : Ids{0xAC, 0xF0, 0x9F, 'a', 0x80, 0xED, 0xA0, 0xC3})
    stream.push(token, text);
  stream.finish(text);
  EXPECT_EQ(text, "€\uFFFDa\uFFFD\uFFFD\uFFFD\uFFFD");
}

TEST(TextStream, AgreesWithDecodingAtOnceAndUndoesEncoding) {
  const Tokenizer tokenizer = tiny_tokenizer(Style::llama);
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    Ids ids;
    std::string text;
    TextStream stream(tokenizer, SpecialTokens::keep);
    for (std::uint64_t at = 0; at < seed % 40; ++at) {
      stream.push(ids.emplace_back(static_cast<std::int32_t>(mix(seed, at) % 280)), text);
    }
    stream.finish(text);
    std::string bytes;
    for (const std::int32_t id : ids) bytes += tokenizer.bytes_of(id, SpecialTokens::keep);
    ASSERT_EQ(text, repair_utf8(bytes));
    ASSERT_EQ(text, tokenizer.decode(tokenizer.encode(text, SpecialTokens::skip), SpecialTokens::keep));
  }
}

TEST(Tokenizer, RefusesOtherOptions) {
  const std::string misnumbered = fmt::format(R"({{"added_tokens": [{}]}})", added_token(300, "<x>", ""));
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", R"(model.type is "Unigram")"},
           {R"({"model": {"dropout": 0.1}})", "model.dropout"},
           {R"({"model": {"byte_fallback": true}})", "model.byte_fallback"},
           {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
           {R"({"model": {"unk_token": "?", "vocab": {"~": null}}})", "model.unk_token"},
           {R"({"model": {"novel": 1}})", "model.novel"},
           {R"({"model": {"merges": ["h e", "x y"]}})", R"(merge 1 needs "xy")"},
           {R"({"model": {"merges": ["h e", "he"]}})", "model.merges[1]"},
           {R"({"model": {"vocab": {"zz": 5}}})", "another token has that id"},
           {R"({"model": {"vocab": {"zz": 4000000000}}})", "model.vocab.zz is 4000000000"},
           {R"({"normalizer": {"type": "NFKC"}})", "normalizer.type"},
           {R"({"pre_tokenizer": null})", "must end with ByteLevel"},
           {R"({"pre_tokenizer": {"type": "Metaspace"}})", "pre_tokenizer.type"},
           {R"({"post_processor": {"type": "RobertaProcessing"}})", "post_processor.type"},
           {R"({"post_processor": {"single": []}})", "post_processor.single"},
           {R"({"decoder": {"type": "WordPiece"}})", "decoder.type"},
           {misnumbered, "added_tokens[0].id is 300"},
       }) {
    expect_refusal([&] { tiny_tokenizer(Style::llama, bad.input); }, {"tokenizer.json: ", bad.complaint});
  }
}

}  // namespace
}  // namespace collectives::detail
