#include "launch/process.h"
#include "planner/analyze/traces.h"

namespace collectives::detail {
namespace {

TEST(AnalyzeCommand, PrintsAReportOrACostFile) {
  const Scratch folder;
  TestTrace trace;
  trace.module("Block_0", 0, 100);
  trace.module(R"(a\"\u001b[2J_0)", 100, 300);
  folder.write("trace.json", trace.text());
  Process report({COLLECTIVES_PROGRAM, "analyze", "--layers", "Block", folder.path()});
  EXPECT_EQ(report.wait(), 0) << report.err();
  expect_within(report.out(), "Clock:    host");
  expect_within(report.out(), "0.1000");
  EXPECT_EQ(report.out().find('\x1b'), std::string::npos);

  Process json({COLLECTIVES_PROGRAM, "analyze", "/dev/stdin", "--json", "--clock", "host"}, "", trace.text());
  EXPECT_EQ(json.wait(), 0) << json.err();
  expect_costs({.costs = pipeline::parse_layer_costs(json.out()), .notes = {}},
               "body Block 100; tail a\"\x1b[2J 300");
  expect_within(json.out(), R"("clock": "host")");

  Process wrong({COLLECTIVES_PROGRAM, "analyze", folder.path(), "--micro-batches", "0"});
  EXPECT_EQ(wrong.wait(), 2);
  expect_within(wrong.err(), "--micro-batches");
}

}  // namespace
}  // namespace collectives::detail
