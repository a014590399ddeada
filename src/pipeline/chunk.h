#pragma once

#include <collectives/pipeline.h>

#include <string>
#include <vector>

#include "pipeline/layout.h"
#include "pipeline/meter.h"
#include "pipeline/output_sample.h"
#include "pipeline/packet.h"

namespace collectives::detail {

/// A run of layers on one stage, and what it keeps between a forward pass and its backward pass.
class LayerChunk {
 public:
  struct Position {
    int stage;
    int chunk;
    /// The most micro-batches between their first and last passes.
    int slots;
    /// Whether the schedule has steps for backward_weights().
    bool defers_weights;
  };

  LayerChunk(StageStreams& streams, StageMeter& meter, const Position& position);

  void add(const pipeline::LayerSpec& spec, const PlacedLayer& place);

  /// The outputs last until the next pass. Micro-batches that train come in order, in every pass.
  const pipeline::Tensors& forward(const PacketLabel& label, const pipeline::Tensors& inputs,
                                   const pipeline::Tensors& parameters, bool trains,
                                   const pipeline::PipelineOptions& options);
  const pipeline::Tensors& backward(int micro_batch, const pipeline::Tensors& gradients);
  /// Does what backward() has put off.
  void backward_weights(int micro_batch);

  /// What was going on when an exception came out, such as ` in the backward pass of layer 3 ("mlp")`. Empty
  /// if it came from no layer.
  std::string interrupted() const;

 private:
  /// When a layer computes the gradients of its weights.
  enum class Weights { in_backward, after_backward, deferred };

  struct Member {
    std::string name{};
    pipeline::LayerKind kind{};
    PlacedLayer place{};
    std::unique_ptr<pipeline::Layer> layer{};
    Stream stream{};
    Weights weights = Weights::in_backward;
    pipeline::Tensors outputs{};
    pipeline::Tensors gradients{};
    /// With full recompute, its inputs, by slot.
    std::vector<Packet> checkpoints{};
    /// Samples of the first forward pass's outputs. Reading one stalls the host of a GPU stage, which
    /// therefore checks only the first slot, once.
    std::vector<OutputSample> samples{};
  };
  enum class Pass { factory, forward, recompute, backward, backward_weights };

  const pipeline::Tensors& run_forward(const pipeline::Context& context, const pipeline::Tensors& inputs);
  /// Its is_last_backward says whether this is the batch's last micro-batch.
  pipeline::Context held_context(int micro_batch);
  void recompute(Member& member, const pipeline::Context& context, int slot);
  void call(Member& member, Pass pass, const pipeline::Context& context, std::optional<int> slot,
            const pipeline::Tensors& in);
  std::vector<TraceArgument> arguments(const pipeline::Context& context) const;

  StageStreams& streams_;
  StageMeter& meter_;
  Position position_;
  std::vector<Member> members_;
  /// Each slot's label and parameters.
  std::vector<Packet> held_;
  pipeline::Tensors hook_outputs_;
  const pipeline::Tensors nothing_;

  const Member* calling_ = nullptr;
  Pass pass_ = Pass::factory;
};

}  // namespace collectives::detail
