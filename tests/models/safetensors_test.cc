#include "models/files/safetensors.h"
#include "models/files/weight_files.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/wire.h"
#include "fuzz/weights_script.h"
#include "models/refusal.h"
#include "models/tiny_model.h"
#include "testing/conformance/reference.h"

namespace collectives::detail {
namespace {

TEST(Safetensors, ReadsRowsOfEveryTypeFromOneFileOrShards) {
  for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
    const Scratch folder;
    const std::size_t shards = type == DataType::float16 ? 3 : 1;
    const auto written = test::write_tiny_model(
        folder.path(), {.style = test::TinyModel::Style::qwen2, .type = type, .shards = shards, .layers = 1});
    const WeightFiles weights(folder.path());
    EXPECT_EQ(weights.entries().size(), written.size());
    for (const auto& [name, shape, values] : written) {
      const StoredTensor tensor =
          shape.size() == 1 ? weights.get(name, {shape[0]}) : weights.get(name, {shape[0], shape[1]});
      test::Bytes rows(5 * tensor.row_bytes);
      tensor.read_rows(shape[0] - 5, 5, rows);
      const std::size_t count = 5 * values.size() / shape[0];
      for (std::size_t at = 0; at < count; ++at) {
        ASSERT_EQ(test::element_at(tensor.type, rows, at), values[values.size() - count + at]) << name;
      }
    }
  }
}

TEST(Safetensors, RefusesAWrongRequestAndAFileThatShrank) {
  const Scratch folder;
  const auto path = folder / single_weights_name;
  test::write_file(path, encode(R"({"w": {"dtype": "F16", "shape": [3, 2], "data_offsets": [0, 12]},
                                    "q": {"dtype": "I8", "shape": [], "data_offsets": [12, 13]}})") +
                             std::string(13, 'x'));
  const WeightFiles weights(folder.path());
  expect_refusal([&] { weights.get("v", {3, 2}); }, {"model.safetensors: it lacks \"v\""});
  expect_refusal([&] { weights.get("w", {2, 3}); }, {"shape of \"w\" is [3, 2]", "[2, 3]"});
  expect_refusal([&] { weights.get("q", {}); }, {"dtype of \"q\" is I8"});
  const StoredTensor tensor = weights.get("w", {3, 2});
  test::Bytes row(4);
  expect_refusal([&] { tensor.read_rows(3, 1, row); }, {"it has 3 rows"});
  expect_refusal([&] { tensor.read_rows(0, 2, row); }, {"into 4 bytes"});
  std::filesystem::resize_file(path, tensor.offset + 10);
  expect_refusal([&] { tensor.read_rows(2, 1, row); }, {"model.safetensors: truncated while in use"});
}

TEST(Safetensors, RefusesAnInconsistentHeader) {
  const Scratch folder;
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"("b": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})", R"("a" and "b" overlap)"},
           {R"("b": {"dtype": "U8", "shape": [3], "data_offsets": [5, 8]})", R"(gap of 1 bytes before "b")"},
           {R"("b": {"dtype": "U8", "shape": [3], "data_offsets": [4, 7]})", "last 1 bytes"},
           {R"("b": {"dtype": "U8", "shape": [5], "data_offsets": [4, 9]})", "truncated"},
           {R"("b": {"dtype": "F32", "shape": [2], "data_offsets": [4, 8]})", "b.data_offsets[1] is 8"},
           {R"("b": {"dtype": "F32", "shape": [1], "data_offsets": [8, 4]})", "b.data_offsets[1] is 4"},
           {R"("b": {"dtype": "F32", "shape": [1], "data_offsets": [4]})", "b.data_offsets is a list, but"},
           {R"("b": {"dtype": "F32", "shape": [4611686018427387905], "data_offsets": [4, 8]})", "overflows"},
           {R"("b": {"dtype": "F32", "shape": [-1], "data_offsets": [4, 8]})", "b.shape[0] is -1"},
           {R"("b": {"dtype": "Q4", "shape": [1], "data_offsets": [4, 8]})", R"(b.dtype is "Q4")"},
           {R"("a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]})", "appears twice"},
       }) {
    const std::string header =
        fmt::format(R"({{"a": {{"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}, {}}})", bad.input);
    test::write_file(folder / single_weights_name, encode(header) + "12345678");
    expect_refusal([&] { WeightFiles{folder.path()}; }, {"model.safetensors: ", bad.complaint});
  }
}

TEST(Safetensors, RefusesWhatIsNoWholeFile) {
  const Scratch folder;
  const auto path = folder / single_weights_name;
  const auto open = [&] { WeightFiles{folder.path()}; };
  expect_refusal(open, {"neither model.safetensors nor"});
  test::write_safetensors(path, {{"w", {2}, {1, 2}}}, DataType::float32);
  for (std::size_t size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    expect_refusal(open, {"model.safetensors: truncated"});
  }
  test::write_file(path, "version 1 of a pointer");
  expect_refusal(open, {"git lfs pull"});
  test::write_file(path, encode(std::string(100'000, '[')));
  expect_refusal(open, {"nests over"});
  std::filesystem::remove(path);
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  expect_refusal(open, {"model.safetensors: it is no regular file"});
  std::filesystem::remove(path);
  std::filesystem::create_directory(path);
  expect_refusal(open, {"model.safetensors: it is a folder"});
  std::filesystem::remove(path);
  std::filesystem::create_symlink("gone", path);
  expect_refusal(open, {"model.safetensors: cannot open it"});
}

TEST(Safetensors, RefusesAnIndexThatDisagreesWithItsShards) {
  const Scratch folder;
  test::write_safetensors(folder / "1.safetensors", {{"a", {1}, {1}}, {"b", {1}, {2}}}, DataType::float32);
  test::write_safetensors(folder / "2.safetensors", {{"b", {1}, {3}}}, DataType::float32);
  for (const BadInput& bad : std::initializer_list<BadInput>{
           {R"("a": "1.safetensors")", R"(1.safetensors holds "b", but)"},
           {R"("a": "1.safetensors", "b": "2.safetensors")", R"(1.safetensors holds "b", but)"},
           {R"("a": "2.safetensors")", R"(puts "a" in 2.safetensors, which does not)"},
           {R"("a": "3.safetensors")", "3.safetensors: cannot open it"},
           {R"("a": "../1.safetensors")", "in the same folder"},
           {R"("a": "/1.safetensors")", "in the same folder"},
           {R"("a": "config.json\u0000.safetensors")", "in the same folder"},
           {R"("a": 1)", "weight_map.a is 1"},
       }) {
    test::write_file(folder / weights_index_name, fmt::format(R"({{"weight_map": {{{}}}}})", bad.input));
    expect_refusal([&] { WeightFiles{folder.path()}; }, {bad.complaint});
  }
}

TEST(Safetensors, SurvivesSeededDamage) {
  const Scratch folder;
  int accepted = 0;
  constexpr int scripts = 3000;
  for (int seed = 0; seed < scripts; ++seed) {
    std::string script;
    for (int at = 0; at < 4 + 3 * (seed % 3); ++at) script += static_cast<char>(mix(seed, at));
    accepted += run_weights_script(script, folder.path()) ? 1 : 0;
  }
  EXPECT_GT(accepted, scripts / 100);
  EXPECT_LT(accepted, scripts / 2);
}

}  // namespace
}  // namespace collectives::detail
