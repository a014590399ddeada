#include "fuzz/weights_script.h"

#include <array>
#include <fstream>
#include <stdexcept>

#include "base/wire.h"
#include "models/files/safetensors.h"
#include "models/files/weight_files.h"

namespace collectives::detail {
namespace {

constexpr std::string_view good_header =
    R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"__metadata__":{"k":"v"},)"
    R"("b":{"dtype":"BF16","shape":[4],"data_offsets":[24,32]},"c":{"dtype":"F16","shape":[0,5],"data_offsets":[32,32]}})";
constexpr std::size_t good_data_bytes = 32;
constexpr std::string_view good_index =
    R"({"weight_map":{"a":"1.safetensors","b":"1.safetensors","c":"1.safetensors"}})";

/// An edit is three bytes: where, how, and with what.
std::string edited(std::string text, std::string_view edits) {
  constexpr auto words = std::to_array<std::string_view>(
      {"0", "1", "8", "-1", ",1", ",0", ",4294967296", "9223372036854775807", "18446744073709551616", "1e3",
       "null", "[", "{}", "\"", "a", "\\u0000", "../", " ", "I64"});
  for (; edits.size() >= 3; edits.remove_prefix(3)) {
    const std::size_t at = static_cast<unsigned char>(edits[0]) % (text.size() + 1);
    const std::size_t removed = edits[1] & 3;
    const std::string_view word = words[static_cast<unsigned char>(edits[2]) % words.size()];
    text.replace(at, removed, (edits[1] & 4) != 0 ? word : edits.substr(2, (edits[1] & 8) != 0 ? 1 : 0));
  }
  return text;
}

void expect_of_reader(bool condition, const std::string& what) {
  if (!condition) throw std::logic_error("the reader " + what);
}

void check_accepted(const WeightFiles& weights, const std::string& content) {
  const std::size_t data_start = 8 + WireReader(content).get<std::uint64_t>();
  std::vector<int> uses(content.size());
  for (const auto& [name, entry] : weights.entries()) {
    expect_of_reader(entry.begin <= entry.end && entry.end <= content.size(),
                     "took a tensor outside the file");
    for (std::size_t at = entry.begin; at < entry.end; ++at) ++uses[at];
  }
  for (std::size_t at = 0; at < uses.size(); ++at) {
    expect_of_reader(uses[at] == (at < data_start ? 0 : 1), "took a gap or an overlap");
  }
  for (const auto& [name, entry] : weights.entries()) {
    if (entry.dtype != "F32" || entry.shape.size() != 2) continue;
    const StoredTensor tensor = weights.get(name, {entry.shape[0], entry.shape[1]});
    std::string bytes(tensor.size_bytes(), '\0');
    tensor.read_rows(0, tensor.rows, std::as_writable_bytes(std::span(bytes)));
    expect_of_reader(bytes == content.substr(entry.begin, 4 * entry.shape[0] * entry.shape[1]),
                     "read other bytes");
  }
}

void put_file(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::remove(path);  // ext4 writes a truncated file out when it is closed, which is slow
  std::ofstream(path, std::ios::binary) << content;
}

}  // namespace

bool run_weights_script(std::string_view script, const std::filesystem::path& folder) {
  enum class Target { whole_file, header, index, file_with_length };
  const auto target = static_cast<Target>(script.empty() ? 0 : script[0] & 3);
  const std::string_view rest = script.substr(script.empty() ? 0 : 1);

  std::string content = encode(edited(std::string(good_header), target == Target::header ? rest : ""));
  for (std::size_t at = 0; at < good_data_bytes; ++at) content += static_cast<char>(at + 1);
  if (target == Target::file_with_length) content = edited(content, rest);
  if (target == Target::whole_file) content = rest;
  std::filesystem::remove(folder / single_weights_name);
  put_file(folder / (target == Target::index ? "1.safetensors" : single_weights_name), content);
  if (target == Target::index) put_file(folder / weights_index_name, edited(std::string(good_index), rest));

  try {
    const WeightFiles weights(folder);
    if (target != Target::index || !weights.entries().empty()) check_accepted(weights, content);
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    expect_of_reader(
        error.code() == ErrorCode::invalid_argument && message.starts_with(folder.string() + "/"),
        "failed with: " + message);
    return false;
  }
}

}  // namespace collectives::detail
