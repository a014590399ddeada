// Runs a model's layers across the ranks of a group. Link to collectives::pipeline.
#pragma once

#include <collectives/error.h>
#include <collectives/group.h>
#include <collectives/layer.h>
#include <collectives/plan.h>
#include <collectives/schedule.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace collectives::detail {
class StageRunner;
}

namespace collectives::pipeline {

struct MicroBatch {
  /// For the first layer, which gets them where they lie.
  Tensors inputs{};
  /// For every layer, such as tokens, positions or labels. They are on the CPU.
  Tensors parameters{};
};

struct Result {
  /// As given to submit().
  std::int64_t step = 0;
  int micro_batch = 0;
  /// The last layer's, on the CPU. They last until the next call of next_result(), stop() or run().
  const Tensors& outputs;
};

/// Where a stage's time went. On a GPU stage `busy` and `transfer` are the GPU's, and overlap the others.
struct StageStatistics {
  /// In layers.
  std::chrono::nanoseconds busy{};
  /// For another stage to have or to want a message.
  std::chrono::nanoseconds waiting{};
  /// Moving messages.
  std::chrono::nanoseconds transfer{};
  std::int64_t bytes_sent = 0;
};

/// Runs all of a stage's layers.
using RunLayers = std::function<void(const Tensors& inputs, Tensors& outputs)>;

/// These may differ by rank.
struct PipelineOptions {
  /// The group's device, which is the default, or the CPU.
  std::optional<Device> device{};
  /// A GPU stage's stream, which must outlive the pipeline. The default is a new one.
  std::optional<Stream> stream{};
  /// Other groups that the layers call. They fail when the pipeline does, which releases their ranks.
  std::vector<Communicator> layer_groups{};
  /// Takes the place of the stage's layers where there is no backward pass, under the rules of
  /// Layer::forward(). It may call `run`, or capture that in a CUDA graph and from then on replay the graph.
  std::function<void(const Context&, const Tensors& inputs, Tensors& outputs, const RunLayers& run)>
      around_forward{};
};

/// The indices in `layers` of those that `stage` runs, ascending, for loading weights before the Pipeline is
/// made. Throws invalid_argument if the plan has no such stage, or does not fit the layers.
std::vector<int> layers_of_stage(const std::vector<LayerSpec>& layers, const Plan& plan, int stage);

/// This rank's stage. One thread at a time uses it, and makes no other call on the group while micro-batches
/// are in flight.
///
/// What a factory or a layer throws fails the group: every rank gets an Error with that text, and with that
/// rank as the culprit. An invalid_argument harms nothing.
class Pipeline {
 public:
  /// Every rank of `group` calls this with the same layers and plan, and builds its own layers. Rank s is
  /// stage s.
  Pipeline(const GroupCoordinator& group, const std::vector<LayerSpec>& layers, const Plan& plan,
           const PipelineOptions& options = {});
  Pipeline(Pipeline&& other) noexcept;
  Pipeline& operator=(Pipeline&& other) noexcept;
  /// Between submit() and stop(), it fails the group.
  ~Pipeline();

  /// Every rank calls this to take one batch through the plan's schedule. The first rank passes one or more
  /// micro-batches, and gets the last layer's outputs for each, on the CPU, which last until the next run().
  ///
  /// The other ranks get nothing, and only the length of their `batch` is read. When the first rank's length
  /// is not Plan::micro_batches, theirs must be the same or 0, or the group fails with contract_violation.
  ///
  /// `step` becomes Context::step on every stage. Without it a run is one step after the last, or step 0 in a
  /// new pipeline.
  ///
  /// A GPU stage returns with its work ordered on its stream.
  std::span<const Tensors> run(std::span<const MicroBatch> batch = {}, std::optional<std::int64_t> step = {});

  /// On the first rank: runs its layers forward and sends the micro-batch on, without waiting for the result.
  /// Any number may be in flight. `step` and `micro_batch` are labels for the layers, the trace and the
  /// result.
  void submit(const MicroBatch& work, std::int64_t step = 0, int micro_batch = 0);
  /// Waits for the oldest micro-batch in flight.
  Result next_result();
  int in_flight() const noexcept;
  /// Discards the results in flight, and ends the other ranks' serve().
  void stop();
  /// On the other ranks: runs what the first rank submits, until it stops. `idle_timeout` limits each wait
  /// for a micro-batch. It may be no_timeout; the default is the group's.
  void serve(std::optional<std::chrono::milliseconds> idle_timeout = {});

  /// Every rank calls this, and gets each stage's figures since the last such call.
  std::vector<StageStatistics> gather_statistics();

  /// The stage's stream, if it is on a GPU.
  Stream stream() const noexcept;

 private:
  std::unique_ptr<detail::StageRunner> runner_;
};

}  // namespace collectives::pipeline
