#include <fmt/core.h>
#include <gtest/gtest.h>

#include "planner/slow_planner.h"

namespace collectives::pipeline::test {
namespace {

std::string file_with(const std::string& fields) {
  return R"({"layers_description": [{"name": "Block", "type": "BODY", "nb_layer": 2, )" + fields + "}]}";
}

std::string why_unreadable(const std::string& text) {
  return refusal([&] { parse_layer_costs(text, "costs.json"); });
}

TEST(LayerCostFiles, OfferTheModesThatHaveMemoryAndFillInTheirTimes) {
  const LayerCost layer =
      parse_layer_costs("\xef\xbb\xbf" + file_with(R"("time": 100, "forward_time": 90, "other": [],
      "memory_select_rec": 4, "memory_select_comm": 3, "memory_both_comm_select": 2, "recompute_time": 1)"))
          .layers[0];
  EXPECT_TRUE(layer.forward_time == 90 && layer.backward_time == 200 && !layer.activation_memory);
  EXPECT_TRUE(layer.recompute == (std::map<Recompute, RecomputeCost>{{Recompute::selective, {208, 4}},
                                                                     {Recompute::communication, {225, 3}},
                                                                     {Recompute::both, {233, 2}}}));

  const auto full_time = [](const std::string& field) {
    const LayerCosts costs = parse_layer_costs(file_with(R"("time": 10, "memory_recompute": 1)" + field));
    return costs.layers[0].recompute.at(Recompute::full).backward_time;
  };
  EXPECT_EQ(full_time(""), 30);
  EXPECT_EQ(full_time(R"(, "recompute_coef": 1)"), 40);
  EXPECT_EQ(full_time(R"(, "recompute_coef": 1, "recompute_time": 7)"), 7);
  EXPECT_EQ(full_time(R"(, "recompute_time ": 8)"), 8);
}

TEST(LayerCostFiles, AreReadAsTheyWereWritten) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    LayerCosts costs = random_problem(seed).costs;
    costs.name = "a \"b\" \\ NaN [\n\\";
    costs.stage_speeds = {1, 0.3};
    costs.working_memory = 2.5;
    costs.analysis = R"({"clock":"host","steps":[1,2]})";
    const std::string text = to_json(costs);
    EXPECT_TRUE(parse_layer_costs(text) == costs) << text;
    EXPECT_PRED2(contains, text, R"("version": 1)");
  }
}

TEST(LayerCostFiles, GiveHalfOfABackwardPassToTheWeightsUnlessTheySayOtherwise) {
  const LayerCosts silent = parse_layer_costs(file_with(R"("time": 1)"));
  EXPECT_EQ(silent.layers[0].backward_weights_share, 0.5);
  EXPECT_FALSE(contains(to_json(silent), "share"));
  const std::string text = to_json(parse_layer_costs(file_with(R"("time": 1, "backward_weights_share": 0)")));
  EXPECT_EQ(parse_layer_costs(text).layers[0].backward_weights_share, 0);
  EXPECT_PRED2(contains, text, R"("version": 1)");
  for (const std::string value : {"-0.5", "1.5", "null", "\"half\""}) {
    EXPECT_PRED2(
        contains, why_unreadable(file_with(R"("time": 1, "backward_weights_share": )" + value)),
        R"(backward_weights_share of layer "Block" is )" + value + ", but must be a number from 0 to 1");
  }
}

TEST(LayerCostFiles, NameTheLayerAndTheFieldOfABadCost) {
  for (const std::string field :
       {"time", "forward_time", "backward_time", "backward_coef", "memory_parameter", "memory_activation",
        "memory_recompute", "select_rec_time", "output_bytes"}) {
    for (const char* value :
         {"-1", "\"5\"", "null", "true", "[1]", "NaN", "Infinity", "-Infinity", "1e999", "1e31"}) {
      std::string fields = field == "time" ? "\"" : R"("time": 1, ")";
      fields.append(field).append("\": ").append(value);
      EXPECT_PRED2(contains, why_unreadable(file_with(fields)), field + R"( of layer "Block" is )");
    }
  }
  EXPECT_EQ(
      why_unreadable(file_with(R"("forward_time": 1)")),
      R"(the layer-cost file "costs.json" is wrong: time of layer "Block" is missing, but must be a number from 0 to 1e30)");
  EXPECT_PRED2(contains, refusal([] { to_json(LayerCosts{.layers = {{.name = "x", .forward_time = NAN}}}); }),
               R"(time of layer "x" is nan)");
}

TEST(LayerCostFiles, RefuseAMisspeltKey) {
  for (const auto& [key, meant] : {std::pair<std::string, std::string>("backward_tme", "backward_time"),
                                   {"backwardTime", "backward_time"},
                                   {"memory_parameter_mb", "memory_parameter"},
                                   {"memory_activation ", "memory_activation"},
                                   {"memory_recomptue", "memory_recompute"},
                                   {"backward_weight_share", "backward_weights_share"},
                                   {"output-bytes", "output_bytes"}}) {
    EXPECT_PRED2(contains, why_unreadable(file_with(fmt::format(R"("time": 1, "{}": 1)", key))),
                 fmt::format(R"(layer "Block" has the unknown key "{}"; did you mean "{}"?)", key, meant));
  }
  EXPECT_PRED2(contains, why_unreadable(file_with(R"("tiem": 1)")), R"("tiem"; did you mean "time"?)");
  EXPECT_PRED2(contains, why_unreadable(R"({"stage_speed": [1]})"), R"(did you mean "stage_speeds"?)");
}

TEST(LayerCostFiles, RefuseAKeyTwice) {
  EXPECT_PRED2(contains, why_unreadable(file_with(R"("time": 1, "x": [1, {"a": []}], "t\u0069me": 2)")),
               R"(time of layer "Block" is given twice)");
  EXPECT_PRED2(contains, why_unreadable(file_with(R"("time": 1, "recompute_time": 3, "recompute_time ": 4)")),
               R"(recompute_time of layer "Block" is given twice)");
  EXPECT_PRED2(contains,
               why_unreadable(R"({"layers_description": [{"a": [1]}, 2], "layers_description": {}})"),
               "layers_description is given twice");
}

TEST(LayerCostFiles, MayHaveKeysOfTheirOwnEvenTwice) {
  const std::string others =
      R"(, "dtype": "bf16", "note": 1, "note": 2, "input_bytes": 4, "model_name": "m")";
  EXPECT_TRUE(parse_layer_costs(file_with(R"("time": 1)" + others)) ==
              parse_layer_costs(file_with(R"("time": 1)")));
}

TEST(LayerCostFiles, SayWhatElseIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "not JSON"},
      {"{\"a\": \"\\", "not JSON"},
      {R"({"a": 1,})", "line 1, column 9: syntax error while parsing object key - unexpected '}'; expected"},
      {R"({"analysis": 1, "layers_description": []})", "analysis is 1, but must be an object"},
      {"[]", "the top level is an array"},
      {"{}", "layers_description is missing"},
      {std::string("{}\0x", 4), "byte 2 is zero"},
      {std::string(100000, '['), "nests more than 64 deep"},
      {R"({"version": 2})", "version is 2, but must be 1"},
      {R"({"layers_description": []})", "is empty"},
      {R"({"layers_description": [{}]})", "layers_description[0].name is missing"},
      {R"({"layers_description": [{"name": "x", "type": "LEG"}]})", "one of: HEAD, BODY, TAIL"},
      {R"({"layers_description": [{"name": "x", "type": "body", "time": 1}]})",
       "nb_layer of layer \"x\" is missing"},
      {R"({"layers_description": [{"name": "x", "type": "HEAD", "nb_layer": 1.5}]})",
       "is 1.5, but must be a whole"},
      {file_with(R"("time": 1, "forward_times": [1])"), "has 1 times, but nb_layer is 2"},
      {file_with(R"("time": 1, "backward_times": [1, -2])"), R"(backward_times[1] of layer "Block" is -2)"}};
  for (const auto& [text, reason] : cases) EXPECT_PRED2(contains, why_unreadable(text), reason);
  EXPECT_PRED2(contains, refusal([] { load_layer_costs("/"); }),
               R"(cannot read the layer-cost file "/": Is a directory)");
}

}  // namespace
}  // namespace collectives::pipeline::test
