// Pipelines with stages on GPUs.
#include <csignal>

#include "gpu/fixture.h"
#include "pipeline/stamp.h"

namespace collectives::test {
namespace {

using pipeline::Context;
using pipeline::Pipeline;
using pipeline::Plan;
using pipeline::Tensors;
using pipeline::test::StampModel;

ON_BOTH_RIGS(Pipelines);

/// `devices` has a G or a C for each stage.
void run_every_schedule(GpuRank& self, std::string_view devices) {
  const Device device = devices[self.rank] == 'G' ? self.world.device() : Device::cpu();
  for (const Plan& plan : pipeline::test::every_schedule(7, self.world.size(), 4)) {
    StampModel model(7);
    Pipeline stage(self.world, model.layers, plan, {.device = device});
    model.run(stage, plan, self.rank == 0);
    if (plan.schedule == pipeline::Schedule::forward_only) model.stream(stage, 8, 4, self.rank == 0);
    for (const pipeline::StageStatistics& one : stage.gather_statistics()) EXPECT_GT(one.busy.count(), 0);
  }
}

TEST_P(Pipelines, RunEveryScheduleOnNccl) {
  for (const int ranks : {1, 2, 3})
    run({.ranks = ranks}, [](GpuRank& self) { run_every_schedule(self, "GGG"); });
}

TEST_P(Pipelines, MixCpuAndGpuStages) {
  run({.ranks = 2}, [](GpuRank& self) { run_every_schedule(self, "CG"); });
  run({.ranks = 3, .backend = "shm"}, [](GpuRank& self) {
    for (const char* devices : {"GCG", "CGG"}) run_every_schedule(self, devices);
  });
}

TEST_P(Pipelines, SubmitWithoutWaitingForTheGpu) {
  run({}, [](GpuRank& self) {
    StampModel model(2);
    Pipeline stage(self.world, model.layers, {{{1}, {1}}}, {.stream = self.on.stream});
    if (self.rank != 0) return stage.serve();
    StampModel::Sample sample(0);
    const Floats input(1, 0);
    cuda().copy(Buffer(input).data(), sample.trail.data(), sizeof(std::int32_t), self.on.stream);
    pipeline::MicroBatch work;
    work.inputs.add(Buffer(Buffer(input).data(), 1, DataType::int32, self.world.device()));
    work.inputs.add(sample.cargo, {1, 0});
    work.parameters.add(sample.note);
    // The first round makes NCCL's connections, for which the host does wait.
    for (const bool held_up : {false, true}) {
      std::optional<Gate> gate;
      if (held_up) gate.emplace(self.on.stream);
      for (int count = 0; count < 4; ++count) stage.submit(work);
      gate.reset();
      while (stage.in_flight() > 0) model.expect_output(0, stage.next_result().outputs);
    }
    stage.stop();
  });
}

TEST_P(Pipelines, ReplayAStageAsAGraph) {
  run({}, [](GpuRank& self) {
    StampModel model(4);
    model.own_streams = false;
    int layer_calls = 0;
    model.on_forward = [&](int, const Context&) { ++layer_calls; };
    const Floats fixed(8, 0);
    std::optional<Graph> graph;
    Tensors recorded;
    const auto replay = [&](const Context& context, const Tensors& inputs, Tensors& outputs,
                            const pipeline::RunLayers& layers) {
      const Buffer trail(Buffer(fixed).data(), inputs[0].data.count(), DataType::int32, self.world.device());
      cuda().copy(trail.data(), inputs[0].data.data(), trail.size_bytes(), context.stream);
      if (!graph) {
        Tensors in;
        in.add(trail);
        graph.emplace(context.stream, [&] { layers(in, recorded); });
      }
      graph->replay();
      outputs = recorded;
      outputs.add(inputs[1]);
    };
    Pipeline stage(self.world, model.layers, {{{2}, {2}}}, {.around_forward = replay});
    // These have trails of one length.
    for (int number = 0; number < 15 && self.rank == 0; number += 3) {
      stage.submit(StampModel::Sample(number).work(), 0, number);
    }
    for (int number = 0; stage.in_flight() > 0; number += 3)
      model.expect_output(number, stage.next_result().outputs);
    self.rank == 0 ? stage.stop() : stage.serve();
    EXPECT_EQ(layer_calls, 3);
    self.world.synchronize(stage.stream());
  });
}

TEST_P(Pipelines, GiveNoResultAfterTheDeviceGroupAloneHasFailed) {
  // Like a model's last layer, it leaves its output on the CPU.
  struct Chooser : pipeline::Layer {
    void forward(const Context&, const Tensors&, Tensors& outputs) override {
      before();
      outputs.add(token);
    }
    std::function<void()> before;
    std::vector<std::int32_t> token = {7};
  };
  run({}, [](GpuRank& self) {
    const auto make = [&](const pipeline::LayerSetup& setup) {
      auto layer = std::make_unique<Chooser>();
      layer->before = [&self, last = setup.index == 1] {
        if (last) self.world.device_group().abort();
      };
      return layer;
    };
    Pipeline stage(self.world, {{"first", make}, {"last", make}}, {{{1}, {1}}});
    const Error error = error_of([&] {
      if (self.rank != 0) return stage.serve();
      stage.submit({});
      stage.next_result();
    });
    expect_error(error, ErrorCode::aborted, {1});
  });
}

TEST_P(Pipelines, NameALayerThatRecomputesSomethingElse) {
  struct Unseeded : pipeline::Layer {
    void forward(const Context&, const Tensors&, Tensors& outputs) override {
      values.fill(++calls);
      outputs.add(values);
    }
    void backward(const Context&, const Tensors&, Tensors&) override {}
    float calls = 0;
    Floats values{8, 0};
  };
  run({.ranks = 1}, [](GpuRank& self) {
    const auto make = [](const pipeline::LayerSetup&) { return std::make_unique<Unseeded>(); };
    const Plan plan{{{1}}, pipeline::Schedule::gpipe, 2, {pipeline::Recompute::full}};
    Pipeline stage(self.world, {{"dropout", make}}, plan);
    expect_error(error_of([&] { stage.run(std::vector<pipeline::MicroBatch>(2)); }),
                 ErrorCode::contract_violation, {0}, {"recompute pass"});
  });
}

TEST_P(Pipelines, NameAStageThatThrowsOrDies) {
  for (const bool dies : {false, true}) {
    run({.ranks = 3, .may_die = dies ? std::vector{1} : std::vector<int>()}, [&](GpuRank& self) {
      StampModel model(3);
      model.on_forward = [&](int index, const Context& context) {
        if (index != 2 || context.micro_batch != 4) return;
        if (dies) std::raise(SIGKILL);
        throw std::runtime_error("bad kernel");
      };
      Pipeline stage(self.world, model.layers, {pipeline::split_evenly(3, 3)});
      const Error error = pipeline::test::expect_failure(dies ? ErrorCode::peer_lost : ErrorCode::aborted,
                                                         dies ? "" : "bad kernel",
                                                         [&] { model.stream(stage, 12, 3, self.rank == 0); });
      EXPECT_EQ(error.culprits(), std::vector{1}) << error.what();
    });
  }
}

}  // namespace
}  // namespace collectives::test
