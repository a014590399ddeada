// Pipelines on CPUs, in several processes.
#include <cmath>
#include <csignal>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "pipeline/stages.h"
#include "support/scratch.h"

namespace collectives::pipeline::test {
namespace {

using namespace std::chrono_literals;

void run_everything(GroupCoordinator& group) {
  for (const int micro_batches : {1, 2, 7}) {
    for (const Plan& plan : every_schedule(10, group.size(), micro_batches)) {
      StampModel model(10);
      Pipeline pipeline(group, model.layers, plan);
      model.run(pipeline, plan, group.is_first_rank());
      if (plan.schedule != Schedule::interleaved)
        model.stream(pipeline, 9, micro_batches, group.is_first_rank());
      model.run(pipeline, plan, group.is_first_rank());

      std::vector<int> builders(model.layers.size());
      for (const LayerSetup& setup : model.built) ++builders[setup.index];
      group.all_reduce(builders);
      EXPECT_TRUE(builders == std::vector(builders.size(), 1));
    }
  }
}

TEST(Pipelines, RunEachLayerOnceUnderEveryScheduleAndInStreams) {
  for (const int stages : {1, 2, 3, 5}) on_stages(stages, run_everything);
}

TEST(Pipelines, RunOverTheNetwork) { on_stages(3, run_everything, {{"COLLECTIVES_CPU_BACKEND", "tcp"}}); }

TEST(Pipelines, TakeBatchesOfAnyLengthFromStepToStep) {
  on_stages(3, [](GroupCoordinator& world) {
    for (Plan plan : every_schedule(7, 3, 3)) {
      StampModel model(7);
      Pipeline pipeline(world, model.layers, plan);
      for (const int length : {2, 8, 3, 1, 5}) {
        plan.micro_batches = length;
        model.run(pipeline, plan, world.is_first_rank());
      }
    }
  });
}

TEST(Pipelines, RunOnASubgroupInItsOrderWithOnlyAHeadOrATailOnAStage) {
  on_stages(4, [](GroupCoordinator& world) {
    const auto group = world.split_group({{3, 0, 2}});
    if (!group) return;
    const Plan plan{{{0}, {2}, {0}}, Schedule::one_f_one_b, 4};
    StampModel model(2);
    Pipeline pipeline(*group, model.layers, plan);
    model.run(pipeline, plan, world.rank() == 3);
  });
}

TEST(Pipelines, RecomputeFullyThemselvesAndTellLayersOfOtherModes) {
  on_stages(2, [](GroupCoordinator& world) {
    const Plan plan{
        {{2}, {1}}, Schedule::one_f_one_b, 5, {Recompute::full, Recompute::selective, Recompute::none}};
    StampModel model(3);
    std::map<int, std::pair<int, int>> calls;  // without a slot, and with one
    model.on_forward = [&](int index, const Context& context) {
      ++(context.slot ? calls[index].second : calls[index].first);
    };
    Pipeline pipeline(world, model.layers, plan);
    model.run(pipeline, plan, world.is_first_rank());
    for (const LayerSetup& setup : model.built) {
      const bool is_body = setup.index >= 1 && setup.index <= 3;
      EXPECT_TRUE(setup.recompute == (is_body ? plan.recompute[setup.index - 1] : Recompute::none));
      EXPECT_EQ(setup.slots, setup.index == 1 ? 1 : 2 - world.rank());
      EXPECT_TRUE(calls[setup.index] == std::pair(setup.index == 1 ? 5 : 0, 5)) << setup.index;
    }
  });
}

TEST(Pipelines, TakeTheStepFromTheFirstRankAndCountOnFromIt) {
  on_stages(3, [](GroupCoordinator& world) {
    for (const Plan& plan : every_schedule(6, 3, 2)) {
      StampModel model(6);
      std::set<std::int64_t> seen;
      model.on_forward = model.on_backward = [&](int, const Context& context) { seen.insert(context.step); };
      Pipeline pipeline(world, model.layers, plan);
      model.run(pipeline, plan, world.is_first_rank(), 20 + 100 * world.rank());
      EXPECT_TRUE(std::exchange(seen, {}) == std::set<std::int64_t>{20});
      model.run(pipeline, plan, world.is_first_rank());
      EXPECT_TRUE(seen == std::set<std::int64_t>{21});
    }
  });
}

TEST(PipelineFaults, ALayerThatRecomputesSomethingElseIsNamed) {
  /// Its mask moves with every call, or else only its last bits do.
  struct Dropout final : Layer {
    explicit Dropout(bool is_seeded) : seeded(is_seeded) {}
    void forward(const Context& context, const Tensors& /*inputs*/, Tensors& outputs) override {
      const int seed = seeded ? context.micro_batch : calls;
      const float kept = 1 + 1e-6F * static_cast<float>(++calls);
      for (int at = 0; at < std::ssize(values); ++at) values[at] = (at + seed) % 10 == 0 ? 0 : kept;
      values[1] = -INFINITY;
      outputs.add(values);
      outputs.add(std::span(values).first(2));
    }
    void backward(const Context& /*context*/, const Tensors& /*gradients*/, Tensors& /*given*/) override {}
    bool seeded;
    int calls = 0;
    std::vector<float> values = std::vector<float>(4096);
  };
  on_stages(2, [](GroupCoordinator& world) {
    const auto train = [&](bool seeded) {
      const auto make = [=](const LayerSetup&) { return std::make_unique<Dropout>(seeded); };
      const Plan plan{{{1}, {1}}, Schedule::gpipe, 3, {Recompute::none, Recompute::full}};
      Pipeline(world, std::vector<LayerSpec>(2, {"dropout", make}), plan).run(std::vector<MicroBatch>(3));
    };
    train(true);
    const Error error = expect_failure(ErrorCode::contract_violation,
                                       "recompute pass of layer 1 (\"dropout\")", [&] { train(false); });
    EXPECT_TRUE(error.culprits() == std::vector{1}) << error.what();
  });
}

TEST(Streams, HaveNoBarrierBetweenSteps) {
  on_stages(2, [](GroupCoordinator& world) {
    GroupCoordinator side = *world.split_group({{0, 1}});
    StampModel model(2);
    // The last stage cannot finish a micro-batch until the first has started the next.
    model.on_forward = [&](int index, const Context& context) {
      if ((index == 0 && context.micro_batch % 6 == 1) || (index == 3 && context.micro_batch % 6 == 0)) {
        side.barrier();
      }
    };
    Pipeline pipeline(world, model.layers, {{{1}, {1}}});
    model.stream(pipeline, 20, 2, world.is_first_rank());
  });
}

TEST(Streams, TakeAnyNumberInFlightAndDiscardThemAtTheStop) {
  on_stages(3, [](GroupCoordinator& world) {
    StampModel model(3);
    Pipeline pipeline(world, model.layers, {split_evenly(3, 3)});
    if (world.is_first_rank()) {
      for (int number = 0; number < 30; ++number)
        pipeline.submit(StampModel::Sample(number).work(), 0, number);
      pipeline.stop();
    } else {
      pipeline.serve();
    }
    model.stream(pipeline, 0, 1, world.is_first_rank());
    model.stream(pipeline, 200, 200, world.is_first_rank());
  });
}

TEST(Streams, DoNotJamOnSmallResultsThatNobodyReadsYet) {
  struct Sized final : Layer {
    void forward(const Context& context, const Tensors& /*inputs*/, Tensors& outputs) override {
      // Now and then a result is large.
      values.assign(is_last && context.step % 97 > 4 ? 250 : is_last ? 16'000 : 17'000, context.micro_batch);
      outputs.add(values);
    }
    bool is_last = false;
    Numbers values;
  };
  const auto body = [](GroupCoordinator& world) {
    const auto make = [&](const LayerSetup&) {
      auto layer = std::make_unique<Sized>();
      layer->is_last = world.is_last_rank();
      return layer;
    };
    Pipeline pipeline(world, std::vector<LayerSpec>(world.size(), {"sized", make}),
                      {split_evenly(world.size(), world.size())});
    if (!world.is_first_rank()) return pipeline.serve();
    int step = 0;
    for (const int window : {7, 7, 300, 7, 8, 1, 20, 7}) {
      for (int number = 0; number < window; ++number) pipeline.submit({}, step++, number);
      for (int number = 0; number < window; ++number) {
        EXPECT_EQ(pipeline.next_result().outputs.values<std::int32_t>(0).back(), number);
      }
    }
    pipeline.stop();
  };
  on_stages(2, body);
  for (const char* backend : {"shm", "tcp"}) on_stages(3, body, {{"COLLECTIVES_CPU_BACKEND", backend}});
}

TEST(Streams, IdleForAsLongAsTheServerAllows) {
  on_stages(2, [](GroupCoordinator& world) {
    StampModel model(2);
    Pipeline pipeline(*world.split_group({{0, 1}}), model.layers, {{{1}, {1}}});
    if (!world.is_first_rank()) {
      const Error error = expect_failure(ErrorCode::timeout, "0.1 s", [&] { pipeline.serve(100ms); });
      EXPECT_TRUE(error.culprits() == std::vector{0}) << error.what();
    }
    // Not a barrier, in which the first rank would be waiting for the server.
    std::array<int, 1> word{};
    Work told = world.is_first_rank() ? world.irecv(word, 1) : world.isend(word, 0);
    while (!told.test()) std::this_thread::sleep_for(10ms);
  });
}

TEST(Streams, LetAHookStandInForTheLayersAndReceiveAtOneAddress) {
  on_stages(2, [](GroupCoordinator& world) {
    StampModel model(2);
    int layer_calls = 0;
    model.on_forward = [&](int, const Context&) { ++layer_calls; };
    Tensors remembered;
    std::set<const void*> addresses;
    const auto hook = [&](const Context&, const Tensors& inputs, Tensors& outputs, const RunLayers& run) {
      addresses.insert(inputs[0].data.data());
      if (remembered.empty()) run(inputs, remembered);
      outputs = remembered;
    };
    Pipeline pipeline(world, model.layers, {{{1}, {1}}}, {.around_forward = hook});
    StampModel::Sample sample(0);
    for (int step = 0; step < 5 && world.is_first_rank(); ++step) {
      pipeline.submit(sample.work());
      model.expect_output(0, pipeline.next_result().outputs);
    }
    world.is_first_rank() ? pipeline.stop() : pipeline.serve();
    EXPECT_EQ(layer_calls, 2);
    EXPECT_EQ(addresses.size(), 1);
  });
}

TEST(Pipelines, CountWhereTheTimeWent) {
  on_stages(2, [](GroupCoordinator& world) {
    StampModel model(2);
    model.on_forward = [](int index, const Context&) {
      std::this_thread::sleep_for(index == 2 ? 20ms : 0ms);
    };
    Pipeline pipeline(world, model.layers, {{{1}, {1}}});
    const auto start = std::chrono::steady_clock::now();
    model.stream(pipeline, 4, 1, world.is_first_rank());
    const auto passed = std::chrono::steady_clock::now() - start;
    const std::vector<StageStatistics> stages = pipeline.gather_statistics();
    const StageStatistics own = stages.at(world.rank());
    EXPECT_TRUE(stages[1].busy >= 80ms && stages[0].waiting > 0ms && stages[0].transfer > 0ms);
    EXPECT_TRUE(own.busy + own.waiting + own.transfer <= passed);
    EXPECT_GT(stages[0].bytes_sent, 87'000 * 4);
    EXPECT_TRUE(pipeline.gather_statistics()[1].busy == 0ms);
  });
}

TEST(Pipelines, TraceEachLayerAndTransfer) {
  const detail::Scratch scratch;
  const auto body = [](GroupCoordinator& world) {
    const TraceSpan span = world.trace_span("train", {{"epoch \"one\"", -3}, {"big", 1LL << 60}}, "lo\"op");
    const Plan plan{{{1}, {1}}, Schedule::zero_bubble, 3, {Recompute::none, Recompute::full}};
    StampModel model(2);
    Pipeline pipeline(world, model.layers, plan);
    for (int step = 0; step < 2; ++step) model.run(pipeline, plan, world.is_first_rank());
  };
  on_stages(2, body, {{"COLLECTIVES_TRACE", scratch.path()}});

  std::multiset<std::string> seen;
  for (const auto& file : std::filesystem::directory_iterator(scratch.path())) {
    const auto trace = nlohmann::json::parse(detail::read_file(file.path()));
    for (const auto& event : trace.at("traceEvents")) {
      seen.insert(event.value("cat", "") + " " + event.value("name", "") + " " + event.at("args").dump());
    }
  }
  for (
      const char* event :
      {R"(forward end "cap" {"chunk":0,"kind":"head","layer":0,"micro_batch":2,"recompute":"none","stage":0,"step":1})",
       R"(recompute block {"chunk":0,"kind":"body","layer":2,"micro_batch":1,"recompute":"full","stage":1,"step":0})",
       R"(backward end "cap" {"chunk":0,"kind":"tail","layer":3,"micro_batch":0,"recompute":"none","stage":1,"step":1})",
       R"(backward_weights block {"chunk":0,"kind":"body","layer":2,"micro_batch":1,"recompute":"full","stage":1,"step":0})",
       R"(stage backward_weights {"chunk":0,"micro_batch":2,"stage":0,"step":1})",
       R"(stage backward {"chunk":0,"micro_batch":2,"stage":0,"step":1})",
       R"(transfer send gradients {"bytes":16,"micro_batch":1,"peer":0,"stage":1,"step":1})",
       R"(transfer recv gradients {"bytes":16,"micro_batch":1,"peer":1,"stage":0,"step":1})"}) {
    EXPECT_EQ(seen.count(event), 1) << event;
  }
  EXPECT_EQ(seen.count(R"(lo"op train {"big":1152921504606846976,"epoch \"one\"":-3})"), 2);
  for (const auto& [category, count] : {std::pair("forward ", 24),
                                        {"backward ", 24},
                                        {"backward_weights ", 12},
                                        {"recompute ", 6},
                                        {"transfer ", 36}}) {
    const std::string start = category;
    EXPECT_EQ(std::ranges::count_if(seen, [&](const std::string& one) { return one.starts_with(start); }),
              count);
  }
}

TEST(PipelineFaults, WrongPlansAndCallsAreRefusedAndHarmNothing) {
  on_stages(3, [](GroupCoordinator& world) {
    constexpr ErrorCode invalid = ErrorCode::invalid_argument;
    StampModel model(3);
    const Plan plan{split_evenly(3, 3)};
    const auto refuse = [&](ErrorCode code, const char* text, const std::vector<LayerSpec>& layers,
                            const Plan& wrong) {
      return expect_failure(code, text, [&] { const Pipeline unused(world, layers, wrong); });
    };
    const std::vector<LayerSpec> body(model.layers.begin() + 1, model.layers.end() - 1);
    refuse(invalid, "2 stages, but the group has 3 ranks", model.layers, {{{2}, {1}}});
    refuse(invalid, "4 body layers in all, but the model has 3", model.layers, {{{2}, {1}, {1}}});
    refuse(invalid, "only 2 layers for 3 stages", {body[0], body[1]}, plan);
    refuse(invalid, "stage 2 no layer", body, {{{2}, {1}, {0}}});
    refuse(invalid, "head layer after a body layer", {body[0], model.layers[0], body[1]}, plan);
    const bool odd = world.rank() == 1;
    const Error error = refuse(ErrorCode::contract_violation, "stage 0 has [0] layers", model.layers,
                               odd ? Plan{{{0}, {2}, {1}}} : plan);
    EXPECT_TRUE(error.culprits() == std::vector{1});
    refuse(ErrorCode::contract_violation, "there are 3 layers", odd ? body : model.layers, plan);
    EXPECT_TRUE(model.built.empty());

    Pipeline pipeline(world, model.layers, plan);
    if (world.is_first_rank()) {
      expect_failure(invalid, "got 0 micro-batches", [&] { pipeline.run(); });
      expect_failure(invalid, "got 333334 micro-batches, but the first rank must pass from 1 to 333333",
                     [&] { pipeline.run(std::vector<MicroBatch>(333'334)); });
      expect_failure(invalid, "nothing is in flight", [&] { pipeline.next_result(); });
      expect_failure(invalid, "the others serve", [&] { pipeline.serve(); });
      MicroBatch on_gpu;
      on_gpu.parameters.add(Buffer(&model, 1, DataType::uint8, Device::cuda()));
      expect_failure(invalid, "must be on the CPU", [&] { pipeline.submit(on_gpu); });
      pipeline.submit(StampModel::Sample(0).work());
      expect_failure(invalid, "call stop() first", [&] { pipeline.gather_statistics(); });
      pipeline.stop();
    } else {
      expect_failure(invalid, "the first rank submits", [&] { pipeline.submit({}); });
      pipeline.serve();
    }
    model.run(pipeline, plan, world.is_first_rank());
  });
}

TEST(PipelineFaults, AnExceptionReachesEveryRankWithItsTextAndCulprit) {
  on_stages(3, [](GroupCoordinator& world) {
    for (int culprit = 0; culprit < 3; ++culprit) {
      for (const std::string place : {"factory", "forward pass", "backward pass", "stream"}) {
        GroupCoordinator group = *world.split_group({{0, 1, 2}});
        StampModel model(3);
        const auto fault = [&](int index, const Context& context) {
          if (index == culprit + 1 && context.micro_batch == 3) throw std::out_of_range("bad weights");
        };
        (place == "backward pass" ? model.on_backward : model.on_forward) = fault;
        if (place == "factory") {
          model.layers[culprit + 1].make = [](const LayerSetup&) -> std::unique_ptr<Layer> {
            throw Error(ErrorCode::invalid_argument, "bad weights");
          };
        }
        const Plan plan{split_evenly(3, 3),
                        place == "backward pass" ? Schedule::gpipe : Schedule::forward_only, 4};
        const std::string text = (place == "stream" ? "forward pass" : place) + " of layer " +
                                 std::to_string(culprit + 1) + " (\"block\"): bad weights";
        const Error error = expect_failure(ErrorCode::aborted, text, [&] {
          Pipeline pipeline(group, model.layers, plan);
          if (place == "stream") return model.stream(pipeline, 8, 3, group.is_first_rank());
          model.run(pipeline, plan, group.is_first_rank());
        });
        EXPECT_TRUE(error.culprits() == std::vector{culprit}) << error.what();
      }
    }
  });
}

TEST(PipelineFaults, AnExceptionCrossesTheGroupsThatLayersCall) {
  on_stages(4, [](GroupCoordinator& world) {
    const ProcessMesh mesh(world, {{"pp", 2}, {"tp", 2}});
    GroupCoordinator tp = mesh.group("tp");
    StampModel model(2);
    model.on_forward = [&](int index, const Context&) {
      if (index == 2 && world.rank() == 3) throw std::runtime_error("out of memory");
      tp.barrier();
    };
    const Plan plan{{{1}, {1}}};
    const Error error = expect_failure(ErrorCode::aborted, "out of memory", [&] {
      Pipeline pipeline(mesh.group("pp"), model.layers, plan, {.layer_groups = {tp}});
      model.run(pipeline, plan, world.rank() < 2);
    });
    EXPECT_TRUE(error.culprits() == std::vector{3}) << error.what();
    world.barrier();
  });
}

TEST(PipelineFaults, AStageThatDiesIsNamedOnEveryStage) {
  for (const int victim : {0, 2, 3}) {
    const auto body = [&](GroupCoordinator& world) {
      StampModel model(4);
      model.on_forward = [&](int, const Context& context) {
        if (world.rank() == victim && context.micro_batch == 5) std::raise(SIGKILL);
      };
      Pipeline pipeline(world, model.layers, {split_evenly(4, 4)});
      const Error error = expect_failure(ErrorCode::peer_lost, "", [&] {
        world.is_first_rank() ? model.stream(pipeline, 20, 4, true) : pipeline.serve(no_timeout);
      });
      EXPECT_TRUE(error.culprits() == std::vector{victim}) << error.what();
    };
    on_stages(4, body, {}, {victim});
  }
}

TEST(PipelineFaults, ServersAreReleasedIfTheFirstRankDoesSomethingElse) {
  on_stages(2, [](GroupCoordinator& world) {
    const Plan plan{{{1}, {1}}};
    for (const bool walks_away : {true, false}) {
      StampModel model(2);
      Pipeline pipeline(*world.split_group({{0, 1}}), model.layers, plan);
      const ErrorCode code = walks_away ? ErrorCode::aborted : ErrorCode::contract_violation;
      const char* text = walks_away ? "without calling stop()" : "it is in serve()";
      if (!world.is_first_rank()) {
        expect_failure(code, text, [&] { pipeline.serve(no_timeout); });
      } else if (walks_away) {
        pipeline.submit(StampModel::Sample(0).work());
      } else {
        expect_failure(code, text, [&] { model.run(pipeline, plan, true); });
      }
    }
  });
}

}  // namespace
}  // namespace collectives::pipeline::test
