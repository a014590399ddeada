#include "fuzz/gguf_script.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "models/files/chat_config.h"
#include "models/files/gguf_config.h"
#include "models/files/tokenizer.h"
#include "models/files/unicode.h"
#include "models/tiny_gguf.h"

namespace collectives::detail {
namespace {

using test::gguf_value;

std::array<std::string, 2> good_gguf_files() {
  const Scratch folder;
  test::GgufContent content = test::convert_tiny_model(
      folder.path(),
      {.layers = 1, .hidden_size = 1, .intermediate_size = 1, .heads = 1, .kv_heads = 1, .head_size = 4});
  content.tensors["quantised"] = {.shape = {1, 32}, .type = 8, .bytes = std::string(34, 'q')};
  content.metadata["tokenizer.chat_template"] = gguf_value("{{ bos_token }}");
  const std::string byte_level = content.bytes();
  test::use_sentencepiece(content, {{"\u2581", -1}, {"a", -2}, {"aa", -3}, {"\u2581a", -3}});
  return {byte_level, content.bytes()};
}

/// An edit is four bytes: two for where, then how, and with what.
std::string edit_gguf(std::string file, std::string_view edits) {
  constexpr auto numbers = std::to_array<std::uint64_t>(
      {0, 1, 2, 8, 9, 12, 32, 256, 0x7FC00000, 1ULL << 31, UINT32_MAX, 1ULL << 62, UINT64_MAX});
  for (; edits.size() >= 4 && !file.empty(); edits.remove_prefix(4)) {
    const std::size_t at = WireReader(edits).get<std::uint16_t>() % file.size();
    const std::string number = encode(numbers[static_cast<unsigned char>(edits[3]) % numbers.size()]);
    const int how = edits[2] & 7;
    const std::string_view put = how == 0   ? ""
                                 : how <= 2 ? std::string_view(number).substr(0, 4UL * how)
                                            : edits.substr(3, 1);
    file.replace(at, how == 0 ? 1 : put.size(), put);
  }
  return file;
}

void expect_of_gguf_reader(bool condition, const std::string& what) {
  if (!condition) throw std::logic_error("the GGUF reader " + what);
}

void read_as_a_model(const std::filesystem::path& path, std::size_t file_bytes) {
  const WeightFiles weights(path);
  std::vector<int> uses(file_bytes);
  for (const auto& [name, entry] : weights.entries()) {
    expect_of_gguf_reader(entry.begin < entry.end && entry.end <= file_bytes,
                          "took a tensor outside the file");
    for (std::size_t at = entry.begin; at < entry.end; ++at) {
      expect_of_gguf_reader(++uses[at] == 1, "took an overlap");
    }
  }
  const ModelConfig config = read_gguf_config(GgufFile(open_input_file(path)), weights);
  const Tokenizer tokenizer(path);
  const Tokens tokens = tokenizer.encode("aaa the h\u00e9llo 123<|end|> a");
  for (const Tokens* list : {&tokens, &config.generation.rules.end_tokens}) {
    for (const std::int32_t token : *list) {
      expect_of_gguf_reader(token >= 0 && std::cmp_less(token, config.vocabulary_size),
                            "gave an unknown token");
    }
  }
  const std::string text = tokenizer.decode(tokens, SpecialTokens::keep);
  expect_of_gguf_reader(find_invalid_utf8(text) == std::string::npos, "decoded to what is not UTF-8");
  read_chat_config(path);
}

}  // namespace

bool run_gguf_script(std::string_view script, const std::filesystem::path& folder) {
  static const std::array<std::string, 2> good = good_gguf_files();
  const int choice = script.empty() ? 0 : script[0] & 7;
  const std::string_view rest = script.substr(script.empty() ? 0 : 1);
  const std::string content = choice == 0 ? std::string(rest) : edit_gguf(good.at(choice & 1), rest);
  const std::filesystem::path path = folder / "model.gguf";
  std::filesystem::remove(path);  // ext4 writes a truncated file out when it is closed, which is slow
  test::write_file(path, content);
  try {
    read_as_a_model(path, content.size());
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    expect_of_gguf_reader(error.code() == ErrorCode::invalid_argument && message.starts_with(path.string()),
                          "failed with: " + message);
    return false;
  }
}

}  // namespace collectives::detail
