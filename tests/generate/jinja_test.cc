// Chat templates, and the Jinja that they are written in.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "models/chat_template.h"
#include "models/refusal.h"
#include "models/tiny_model.h"

namespace collectives::detail {
namespace {

class ChatTemplates : public ::testing::Test {
 public:
  void write(const char* name, std::string_view content) const { test::write_file(folder / name, content); }
  std::string render() const { return ChatTemplate(folder).render(messages); }
  std::string render(std::string_view source) const {
    write("chat_template.jinja", source);
    return render();
  }
  void expect_refusals(std::initializer_list<detail::BadInput> templates) const {
    for (const detail::BadInput& bad : templates) {
      expect_refusal([&] { render(bad.input); }, {"chat_template.jinja", bad.complaint});
    }
  }

  Scratch scratch;
  std::filesystem::path folder = scratch.path();
  std::vector<ChatMessage> messages = {{"user", "hi"}};
};

std::string repeated(std::string_view text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

// check_chat.py requires the same texts of transformers.
TEST_F(ChatTemplates, GiveWhatTransformersGives) {
  const nlohmann::json file = nlohmann::json::parse(test::read_file(COLLECTIVES_JINJA_CASES));
  write("tokenizer_config.json", R"({"bos_token": "<s>"})");
  messages.clear();
  for (const auto& message : file["messages"]) messages.push_back({message["role"], message["content"]});
  ASSERT_FALSE(file["cases"].empty());
  for (const auto& pair : file["cases"]) {
    EXPECT_EQ(render(pair[0].get<std::string>()), pair[1].get<std::string>()) << pair[0];
  }
}

TEST_F(ChatTemplates, RefuseWhatTheyLackByName) {
  expect_refusals({{"\n\n{% macro f() %}{% endmacro %}", R"(line 3: the statement "macro" is not supported)"},
                   {"{% include 'x' %}", R"(the statement "include")"},
                   {"{% set x %}a{% endset %}", "endset"},
                   {"\n{{ messages\n|tojson }}", R"(line 3: the filter "tojson" is not supported)"},
                   {"{{ 1 is odd }}", R"(the test "odd")"},
                   {"{{ 'a'.title() }}", R"(the method "title" of a string)"},
                   {"{{ 'a b'.split(' ', 1) }}", R"(number of arguments to "split")"},
                   {"{{ []|join(d='') }}", R"(the argument d of "join")"},
                   {"{{ lipsum() }}", R"(the function "lipsum")"},
                   {"{{ 1 / 2 }}", R"(the operator "/")"},
                   {"{{ 1 < 2 < 3 }}", "a chain of comparisons"},
                   {"{{ 1.5 }}", "floating-point"},
                   {"{{ (1, 2) }}", "a tuple"},
                   {"{{ {} }}", "a dict literal"},
                   {"{{ messages }}", "printing a list"},
                   {"{% for key in messages[0] %}{% endfor %}", "iterating over a dict"},
                   {"{{ 9223372036854775807 + 1 }}", "64 bits"}});
}

TEST_F(ChatTemplates, SayWhatIsWrongWithThem) {
  expect_refusals({{"{{ raise_exception('No system role') }}", R"(refuses these messages: "No system role")"},
                   {"{% if true %}", R"(ends without "endif")"},
                   {"{% if true %}{% endfor %}", R"("endfor" is out of place)"},
                   {"a\n{{ 1", "line 2: a tag is not closed"},
                   {"{{ 'a\\", "a string is not closed"},
                   {"{# a", "a comment is not closed"},
                   {"{{ '\\ud800' }}", "gives no character"},
                   {"{{ 1 + }}", "an expression is expected"},
                   {"{{ 'a' + eos_token }}", R"(the undefined "eos_token")"},
                   {"{{ missing.x }}", R"(the undefined "missing")"},
                   {"{{ 1 % 0 }}", "divides by zero"},
                   {"{{ 'a'[::0] }}", "step is zero"},
                   {"{% for a, b in [[1]] %}{% endfor %}", "number of variables"},
                   {"a\xFF", "byte 1 is not text"}});
}

TEST_F(ChatTemplates, AreBoundedInDepthWorkAndOutput) {
  const auto looping = [](std::string_view start, std::string_view step) {
    return fmt::format(
        "{{% set n = namespace(x={}) %}}{{% for i in range(99) %}}{{% set n.x = {} %}}{{% endfor %}}", start,
        step);
  };
  expect_refusals({{"{{ " + repeated("(", 5000) + "}}", "nested too deeply"},
                   {"{{ " + repeated("not ", 5000) + "}}", "nested too deeply"},
                   {"{{ " + repeated("- ", 5000) + "}}", "nested too deeply"},
                   {"{{ 1" + repeated("+1", 5000) + "}}", "nested too deeply"},
                   {repeated("{% if 1 %}", 5000), "nested too deeply"},
                   {looping("1", "[n.x]"), "nested too deeply"},
                   {looping("1", "n"), "a namespace inside another value"},
                   {looping("'a'", "n.x ~ n.x"), "too much work"},
                   {looping("[1]", "n.x + n.x"), "too much work"},
                   {looping("'aa'", "n.x.replace('a', n.x)"), "too much work"},
                   {"{{ range(999999999999)|length }}", "too much work"},
                   {repeated("{% for i in range(99) %}", 9) + repeated("{% endfor %}", 9), "too much work"},
                   {"{% for i in range(2000) %}" + repeated("text", 200) + "{% endfor %}", "too much text"},
                   {repeated("text", 300000), "at most 1048576 bytes"}});
  // The bounds grow with the conversation.
  messages.assign(400, {"user", repeated("text", 5000)});
  EXPECT_EQ(render("{% for m in messages %}{{ '<' + m.content + '>' + '.' + '.' }}{% endfor %}").size(),
            400U * 20004);
}

TEST_F(ChatTemplates, ComeFromEitherFile) {
  expect_refusal([&] { render(); }, {"has no chat template", "--chat"});
  write("special_tokens_map.json", R"({"eos_token": {"content": "older"}})");
  write("tokenizer_config.json", R"({"chat_template": "{{ eos_token }}", "eos_token": "newer"})");
  EXPECT_EQ(render(), "older");
  test::patch_json(folder / "tokenizer_config.json", R"({"added_tokens_decoder": {}})");
  EXPECT_EQ(render(), "newer");
  write("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "{%"}]})");
  expect_refusal([&] { render(); }, {"tokenizer_config.json: chat_template", R"(named "default")"});
  write(
      "tokenizer_config.json",
      R"({"chat_template": [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]})");
  EXPECT_EQ(render(), "b");
  EXPECT_EQ(render("\uFEFFc\r\nd\r\n"), "c\nd");
  write("tokenizer_config.json", R"({"sanitize_control_tokens": true})");
  expect_refusal([&] { render(); }, {"sanitize_control_tokens", "not supported"});
}

}  // namespace
}  // namespace collectives::detail
