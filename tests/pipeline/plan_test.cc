#include <collectives/plan.h>

#include "pipeline/stamp.h"
#include "support/scratch.h"

namespace collectives::pipeline::test {
namespace {

using Split = std::vector<std::vector<int>>;

void expect_refused(const std::string& text, const std::function<void()>& call) {
  expect_failure(ErrorCode::invalid_argument, text, call);
}

TEST(Plans, SplitEvenlyOrRefuse) {
  EXPECT_TRUE(split_evenly(10, 3) == Split({{4}, {3}, {3}}));
  EXPECT_TRUE(split_evenly(5, 5) == Split(5, {1}));
  EXPECT_TRUE(split_evenly(7, 2, 2) == Split({{2, 2}, {2, 1}}));
  expect_refused("4 layers cannot be split over 5 stages", [] { split_evenly(4, 5); });
  expect_refused("over 2 stages of 3 chunks", [] { split_evenly(5, 2, 3); });
  expect_refused("stages is 0", [] { split_evenly(5, 0); });
}

TEST(Plans, ThatContradictThemselvesAreRefused) {
  validate({{{0}, {3}, {0}}});
  expect_refused("stages is 0", [] { validate({}); });
  expect_refused("chunks is 0", [] { validate({Split(2)}); });
  expect_refused("layers in stage 1 is 0", [] { validate({{{1}, {0}, {1}}}); });
  expect_refused("layers in stage 0 is -1", [] { validate({{{-1}, {2}}}); });
  expect_refused("stage 1 has 2 chunks", [] { validate({{{1}, {1, 1}}, Schedule::interleaved}); });
  expect_refused("recompute has 1 modes",
                 [] { validate({{{1}, {1}}, Schedule::gpipe, 1, {Recompute::full}}); });
}

TEST(PlanFiles, GiveBackThePlanThatWasWritten) {
  const detail::Scratch scratch;
  for (const Plan& plan : every_schedule(11, 3, 5)) {
    scratch.write("plan.json", to_json(plan));
    EXPECT_TRUE(load_plan(scratch.path() + "/plan.json") == plan) << to_json(plan);
  }
  expect_refused("absent.json\": No such file", [&] { load_plan(scratch.path() + "/absent.json"); });
  expect_refused("Is a directory", [&] { load_plan(scratch.path()); });
}

TEST(PlanFiles, KeepTheirVersionWithTheZeroBubbleSchedule) {
  EXPECT_TRUE(
      to_json({{{1}}, Schedule::zero_bubble}).starts_with(R"({"version": 1, "schedule": "zero-bubble",)"));
}

TEST(PlanFiles, ListAStagesModesChunkByChunk) {
  const Plan plan = parse_plan(R"({"schedule": "interleaved", "stages": [
      {"layers": 2, "chunks": [1, 1], "recompute": ["selective", "both"]},
      {"layers": 2, "chunks": [1, 1], "recompute": ["communication", "full"]}]})");
  EXPECT_TRUE(plan.recompute == std::vector({Recompute::selective, Recompute::communication, Recompute::both,
                                             Recompute::full}));
}

TEST(PlanFiles, MayBeAReportWithOtherFields) {
  const Plan plan = parse_plan(
      "\xEF\xBB\xBF"
      R"({"step_time": 456.5, "stages": [
      {"layers": 2, "recomputed": 1, "memory": 10.5}, {"layers": 1.0, "recomputed": 0, "notes": [null]}]})");
  EXPECT_TRUE(plan == Plan({{{2}, {1}}, Schedule::forward_only, 1, {Recompute::full, {}, {}}}));
}

TEST(PlanFiles, ThatAreWrongGetTheirNameAndTheField) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "is not JSON"},
      {"{\n\"stages\": [", "line 2"},
      {std::string("{}\0x", 4), "byte 2 is zero"},
      {std::string(100'000, '[') + std::string(100'000, ']'), "the top level is an array"},
      {"{}", "stages is missing"},
      {R"({"version": 2})", "version is 2, but must be 1"},
      {R"({"schedule": 1})", "schedule is 1, but must be a string"},
      {R"({"schedule": "best"})", "\"best\""},
      {R"({"micro_batches": 0})", "micro_batches is 0"},
      {R"({"microbatches": 8, "stages": [{"layers": 1}]})",
       R"("microbatches"; did you mean "micro_batches"?)"},
      {R"({"shedule": "1f1b", "stages": [{"layers": 1}]})", R"(did you mean "schedule"?)"},
      {R"({"stages": [{"layers": 1, "recomptued": 1}]})", R"(stages[0] has the unknown key "recomptued")"},
      {R"({"stages": [{"layers": 1}, {"layers": 1, "layers": 2}]})", "stages[1].layers is given twice"},
      {R"({"stages": []})", "stages is 0"},
      {R"({"stages": [3]})", "stages[0] is 3, but must be an object"},
      {R"({"stages": [{"layers": 1}, {}]})", "stages[1].layers is missing"},
      {R"({"stages": [{"layers": "1"}]})", "stages[0].layers is \"1\""},
      {R"({"stages": [{"layers": 1.5}]})", "stages[0].layers is 1.5"},
      {R"({"stages": [{"layers": 4294967297}]})", "stages[0].layers is 4294967297"},
      {R"({"stages": [{"layers": 1, "recomputed": 2}]})", "stages[0].recomputed is 2"},
      {R"({"stages": [{"layers": 1, "recompute": ["some"]}]})", "stages[0].recompute[0]"},
      {R"({"stages": [{"layers": 2, "recompute": ["full"]}]})", "stages[0].recompute has 1 modes"},
      {R"({"stages": [{"layers": 1, "recomputed": 0, "recompute": ["full"]}]})", "recomputed is 0"},
      {R"({"stages": [{"layers": 3, "chunks": [1, 1]}]})", "stages[0].chunks adds up to 2"},
      {R"({"stages": [{"layers": 2, "chunks": [1, 1]}]})", "only interleaved"}};
  for (const auto& one : cases) {
    for (const char* text : {"the plan \"a.json\"", one.second}) {
      expect_refused(text, [&] { parse_plan(one.first, "a.json"); });
    }
  }
}

TEST(TensorLists, CheckShapesTypesAndIndices) {
  std::vector<float> six(6);
  Tensors list;
  list.add(six, {2, 3});
  list.add(list[0]);
  EXPECT_EQ(list.values<float>(1).data(), six.data());
  expect_refused("[2, 2]", [&] { list.add(six, {2, 2}); });
  expect_refused("[-2, -3]", [&] { list.add(six, {-2, -3}); });
  expect_refused("null pointer", [&] { list.add(Buffer(nullptr, 1, DataType::int8)); });
  expect_refused("no tensor 2 in a list of 2", [&] { (void)list[2]; });
  expect_refused("is float32 on the CPU, not int32", [&] { list.values<std::int32_t>(0); });
}

}  // namespace
}  // namespace collectives::pipeline::test
