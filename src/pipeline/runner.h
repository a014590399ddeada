#pragma once

#include <collectives/pipeline.h>

#include <deque>
#include <vector>

#include "base/fork.h"
#include "pipeline/batch_steps.h"
#include "pipeline/chunk.h"
#include "pipeline/links.h"

namespace collectives::detail {

/// The state behind a Pipeline.
class StageRunner {
 public:
  StageRunner(const GroupCoordinator& group, pipeline::PipelineOptions options);
  StageRunner(const StageRunner&) = delete;
  StageRunner& operator=(const StageRunner&) = delete;
  ~StageRunner();

  /// Not part of the constructor, so that the destructor runs if it throws.
  void build(const std::vector<pipeline::LayerSpec>& layers, const pipeline::Plan& plan);

  std::span<const pipeline::Tensors> run(std::span<const pipeline::MicroBatch> batch,
                                         std::optional<std::int64_t> step_number);

  void submit(const pipeline::MicroBatch& work, std::int64_t step, int micro_batch);
  pipeline::Result next_result();
  int in_flight() const noexcept { return static_cast<int>(started_ - finished_); }
  void stop();
  void serve(std::optional<Milliseconds> idle_timeout);

  std::vector<pipeline::StageStatistics> gather_statistics();
  Stream stream() const noexcept { return streams_.home(); }

 private:
  using Key = PacketPool::Key;

  /// Runs `body` with the stage's device current. Whatever it throws fails the pipeline.
  template <class Body>
  void guarded(const Body& body);
  [[noreturn]] void fail_with_current_exception();
  void fail_groups(const Error& cause) noexcept;
  void check_stream_call(std::string_view call, bool for_first_rank) const;
  void check_stopped(std::string_view call) const;
  void check_kind(const Packet& packet, PacketKind wanted) const;

  void check_batch(std::span<const pipeline::MicroBatch> batch) const;
  /// On a later stage: takes the step that begins every list, whose packet says how long the batch is.
  void receive_first_micro_batch(std::size_t own_length);
  std::span<const pipeline::Tensors> unpack_results();
  void compute(const pipeline::Step& step, std::span<const pipeline::MicroBatch> batch);
  void exchange(const pipeline::Step& step);
  /// Takes a stream's micro-batch through this stage.
  void pass_on(const PacketLabel& label, const pipeline::Tensors& inputs,
               const pipeline::Tensors& parameters);
  void pack(Packet& packet, const PacketLabel& label, const pipeline::Tensors& tensors,
            const pipeline::Tensors& parameters);
  void send_request(const PacketLabel& label, const pipeline::Tensors& tensors,
                    const pipeline::Tensors& parameters);
  /// Frees the results that the first rank has taken, or waits for all.
  void reap_results(bool all);

  std::optional<DeviceScope> closing_;  // first, so that the device is current while the rest is destroyed
  ForkMark mark_;
  GroupCoordinator group_;
  pipeline::PipelineOptions options_;
  StageStreams streams_;
  StageMeter meter_;
  StageLinks links_;
  std::deque<LayerChunk> chunks_;
  PacketPool inbox_{streams_, false};
  PacketPool outbox_{streams_, false};
  const pipeline::Tensors nothing_;

  // For run().
  BatchSteps steps_;
  // The first rank sets these two, and its packets tell the others.
  std::int64_t step_ = 0;
  int micro_batches_ = 0;
  // These keep the length of the longest batch.
  std::deque<Packet> batch_results_;
  std::vector<pipeline::Tensors> batch_outputs_;

  // For streams. Results are numbered in order; the last rank counts those that it has sent.
  PacketPool results_{streams_, true};
  std::vector<StageLinks::Posted> posted_;
  std::int64_t started_ = 0;
  std::int64_t finished_ = 0;
  bool streaming_ = false;
};

}  // namespace collectives::detail
