#include <zlib.h>

#include <algorithm>
#include <random>

#include "fuzz/trace_script.h"
#include "planner/analyze/trace.h"
#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

constexpr const char* two_blocks = "body Block 100 300";

TestTrace two_block_trace() {
  TestTrace trace;
  trace.add("Block_0", 0, 100);
  trace.add("Block_1", 100, 300);
  return trace;
}

std::string gzipped(const std::string& text) {
  const Scratch folder;
  gzFile file = gzopen((folder.path() + "/packed").c_str(), "wb1");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return folder.read("packed");
}

std::string edge(char phase, std::string_view name, int time) {
  return fmt::format(R"({{"ph":"{}",{}"pid":1,"tid":1,"ts":{}}})", phase,
                     name.empty() ? "" : fmt::format(R"("name":"{}",)", name), time);
}

TEST(TraceReader, ReadsEveryFormOfFile) {
  const std::string list = two_block_trace().list();
  const std::string object = two_block_trace().text();
  for (const std::string& text :
       {object, "[" + list + "]", "[" + list, "[" + list + ",\r\n", "[" + list + ",]",
        "\xEF\xBB\xBF" + object, R"({"traceEvents":[)" + list, gzipped(object),
        gzipped("\xEF\xBB\xBF[") + gzipped(list),
        R"({"a":{"traceEvents":[1]},"b":"]}\"","traceEvents":[)" + list +
            R"(],"c":[{"ph":"X"},{"ph":"X"}],"d":1})",
        R"([{},{"ph":"C","args":{"x":NaN,"y":[{},{}]}},{"ph":"X","cat":"cpu_op","name":"a::\q)"
        "\xFF\"}," +
            list + "]"}) {
    SCOPED_TRACE(text);
    expect_costs(analyze_texts({text}), two_blocks);
  }
  expect_note(analyze_texts({"[" + list}), "no closing bracket");
}

TEST(TraceReader, KeepsNanosecondsOfEpochTimesAndNumbersInStrings) {
  expect_costs(
      analyze_texts({R"([{"ph":"B","name":"Block\u005f0","pid":"1","tid":"a","ts":"1700000000000000.001"},
                                  {"ph":"E","pid":1,"tid":"a","ts":1700000000000000.004},
                                  {"ph":"X","name":"Block_1","pid":1,"tid":"a","ts":1.7000000000000011e15,"dur":"2.5"}])"}),
      "body Block 0.003 2.5");
  EXPECT_EQ(parse_microseconds("-1.0005"), -1001);
  EXPECT_EQ(parse_microseconds("5e-4"), 1);
  EXPECT_EQ(parse_microseconds("12E+2"), 1'200'000);
  for (const char* bad : {"", "-", "1.2.3", "1e", "1e400", "4000000000000001", "NaN", "1,5"}) {
    EXPECT_FALSE(parse_microseconds(bad)) << bad;
  }
}

TEST(TraceReader, PairsBeginningsAndEndsInAnyOrder) {
  std::vector<std::string> edges = {
      edge('B', "net", 0),       edge('B', "Block_0", 0),    edge('B', "lost", 20),
      edge('B', "empty", 30),    edge('E', "empty", 30),     edge('E', "Block_0", 100),
      edge('B', "Block_1", 100), edge('B', "aten::mm", 110), edge('E', "", 120),
      edge('E', "", 400),        edge('E', "net", 500),      edge('B', "Block_2", 600)};
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    const auto analysis = analyze_texts({fmt::format("[{}]", fmt::join(edges, ","))});
    expect_costs(analysis, two_blocks);
    expect_note(analysis, "2 span(s) without an end");
    std::ranges::shuffle(edges, random);
  }
}

TEST(TraceReader, IsNotMisledByBracketsInStringsAcrossManyBatches) {
  TestTrace trace;
  for (int index = 0; index < 3000; ++index) {
    trace.module(fmt::format("Block_{}", index), index * 10, 1 + index % 7);
    trace.add(R"(a\"},{\\)", index * 10, 1, "kernel",
              index % 2 == 0 ? R"("x":[{},{},{}])" : R"("y":"},{},{")");
  }
  trace.add("big", 0, 1, "kernel", fmt::format(R"("x":"{}")", std::string(600'000, 'x')));
  const auto times = analyze_texts({trace.text()}).costs.layers.at(0).forward_times;
  ASSERT_EQ(times.size(), 3000U);
  for (int index = 0; index < 3000; ++index) ASSERT_NEAR(times[index] * 1000, 1 + index % 7, 1e-6);
}

TEST(TraceReader, NamesTheFileAndThePlaceOfAFault) {
  const std::string good = "[" + two_block_trace().list() + ",\n";
  const std::string more = ",\n" + two_block_trace().list() + "]";
  expect_refusal(good + R"({"ph":"X","na)", "trace.json: line 3, column 14 (byte 178): the file ends");
  expect_refusal(good + R"({"ph":"X" "a":1})" + more, "line 3, column");
  expect_refusal(good + R"({"ph":"X","args":{"a":[1 2]}})" + more, "line 3, column");
  expect_refusal(good + R"({"ph":"X","args":{"a":[1}})" + more, "line 3, column 25");
  expect_refusal(good + R"({"ph":"X","name":"a})" + more, "is a quote missing");
  expect_refusal(good + R"({} {})" + more, "line 3, column 4 (byte 168): expected a comma or ]");
  expect_refusal(good + R"({"ph":"X","name":"a","ts":"soon","dur":1})" + more,
                 R"(line 3, column 1 (byte 165): this event's "ts" is "soon")");
  expect_refusal(good + "7]", "expected an event");
  expect_refusal(good + "{}] x", "more text after the end");
  const std::string packed = gzipped(good);
  expect_refusal(packed.substr(0, packed.size() - 12), "cannot unpack it");
  expect_refusal("\xFF\xFE[", "UTF-16");
  expect_refusal("", "trace.json is not a trace: it is empty");
  expect_within(refusal_of({"/nowhere/trace.json"}), "cannot open /nowhere/trace.json");
}

TEST(TraceReader, HasLimitsOnNestingAndSize) {
  const auto nested = [](int depth) {
    return fmt::format(R"([{{"a":{}{}}},{}])", std::string(depth - 1, '['), std::string(depth - 1, ']'),
                       two_block_trace().list());
  };
  expect_costs(analyze_texts({nested(max_trace_nesting)}), two_blocks);
  expect_refusal(nested(max_trace_nesting + 1), "deeper than the limit of 64");
  expect_refusal(R"([{"name":")" + std::string(max_event_bytes, 'x') + "\"}]", "limit of 16 MiB");
}

TEST(TraceReader, SkipsOtherFilesInAFolderButNotBrokenTraces) {
  const Scratch folder;
  std::filesystem::create_directory(folder.path() + "/rank_0");
  expect_within(refusal_of({folder.path()}), "there is no trace in");
  folder.write("rank_0/trace_view.json.gz", gzipped(two_block_trace().text()));
  for (const char* name : {"notes.txt", "._rank0.json", "empty.json"}) folder.write(name, "");
  folder.write("config.json", R"({"layers": 2})");
  folder.write("log.json", "{\"a\":1}\n{\"a\":2}\n");
  folder.write("list.json", "[1, [2]]");
  for (int index = 0; const char* line : {"[2026-01-01 10:00:00] start\n", "[INFO: a]\n", "['a', {}]"}) {
    folder.write(fmt::format("{}.log.gz", index++), gzipped(line));
  }
  folder.write("table.csv.gz", gzipped("a,b\n"));
  std::uint64_t left = 1;
  const auto analysis = pipeline::analyze_traces(
      {folder.path()},
      {.on_progress = [&](std::uint64_t done, std::uint64_t total) { left = total - done; }});
  expect_costs(analysis, two_blocks);
  expect_note(analysis, "config.json: it has no trace events");
  EXPECT_EQ(left, 0U);
  folder.write("rank_1.json", two_block_trace().text().substr(0, 80));
  expect_within(refusal_of({folder.path()}), "rank_1.json: line 2");
}

TEST(TraceReader, DropsShortSpansAndEndlessNamesBeforeLayers) {
  const Scratch folder;
  TestTrace text;
  for (int index = 0; index < 2000; ++index) text.add(index % 2 == 0 ? "tiny" : "asked", index, 0.5);
  for (std::size_t index = 0; index < 3 * max_layer_instances; ++index)
    text.add(fmt::format("op_{}", index), 0, 1);
  text.add("Block_0", 0, 0.1);
  folder.write("trace.json", text.text());
  const std::vector<WantedName> wanted = {{"asked"}};
  Trace trace(wanted);
  load_trace(folder.path() + "/trace.json", trace, {}, 1500);
  EXPECT_EQ(trace.spans.size(), 1001U);
  EXPECT_LT(trace.names.labels.size(), 3000U);
  EXPECT_TRUE(trace.names.overflowed);
}

TEST(TraceReader, SurvivesSeededDamage) {
  const Scratch folder;
  const std::string path = folder.path() + "/trace.json";
  const std::array<std::string_view, 14> pieces = {"\"", "\\", "},{", "[",  "]", "{",    "}",
                                                   ",",  ":",  "-",   "e9", "0", "\xFF", "3999999999999999"};
  std::mt19937 random(7);
  int accepted = 0;
  for (const char* name : {"pytorch", "scope_layer", "scope_paths", "pipeline", "memory"}) {
    const std::string seed = read_file(fmt::format("{}/{}.json", TRACE_SEEDS, name));
    ASSERT_TRUE(run_trace_script(seed, path)) << name;
    for (int round = 0; round < 100; ++round) {
      std::string text = seed;
      for (unsigned edits = 1 + random() % 2; edits > 0; --edits) {
        const std::size_t place = random() % text.size();
        const std::size_t length = random() % 3;
        const std::string copy = seed.substr(random() % seed.size(), 8);
        text.replace(place, length, round % 3 == 0 ? copy : std::string(pieces.at(random() % pieces.size())));
      }
      SCOPED_TRACE(text);
      accepted += run_trace_script(text, path);
    }
  }
  EXPECT_GT(accepted, 20);
  EXPECT_LT(accepted, 380);
}

}  // namespace
}  // namespace collectives::detail
