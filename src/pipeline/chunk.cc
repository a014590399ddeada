#include "pipeline/chunk.h"

#include <algorithm>
#include <ranges>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

using pipeline::Context;
using pipeline::Tensors;

constexpr auto pass_names =
    std::to_array<std::string_view>({"factory", "forward", "recompute", "backward", "backward_weights"});

}  // namespace

LayerChunk::LayerChunk(StageStreams& streams, StageMeter& meter, const Position& position)
    : streams_(streams), meter_(meter), position_(position), held_(position.slots, Packet(streams, false)) {}

void LayerChunk::add(const pipeline::LayerSpec& spec, const PlacedLayer& place) {
  Member& member = members_.emplace_back(Member{spec.name, spec.kind, place});
  calling_ = &member;
  const bool recomputed = place.recompute == pipeline::Recompute::full;
  if (!spec.make) throw_invalid("LayerSpec::make is empty");
  member.layer = spec.make({place.index, streams_.device(), streams_.home(), place.recompute,
                            recomputed ? std::min(position_.slots, 1) : position_.slots});
  if (!member.layer) throw_invalid("it returned null");
  member.stream = member.layer->stream().value_or(streams_.home());
  if (member.layer->splits_backward()) {
    // A recomputed layer has one slot, which the next micro-batch overwrites. More would undo the saving.
    member.weights = position_.defers_weights && !recomputed ? Weights::deferred : Weights::after_backward;
  }
  if (recomputed) member.checkpoints = std::vector(position_.slots, Packet(streams_, false));
  if (recomputed) member.samples.resize(streams_.cuda() == nullptr ? position_.slots : 1);
  calling_ = nullptr;
}

const Tensors& LayerChunk::forward(const PacketLabel& label, const Tensors& inputs, const Tensors& parameters,
                                   bool trains, const pipeline::PipelineOptions& options) {
  Context context{parameters, label.step, label.micro_batch, std::nullopt, streams_.home()};
  if (trains) {
    context.slot = label.micro_batch % position_.slots;
    held_[*context.slot].pack(label, nothing_, parameters);
  }
  const Tensors* outputs = &hook_outputs_;
  const auto work = [&] {
    if (trains || !options.around_forward) {
      outputs = &run_forward(context, inputs);
      return;
    }
    hook_outputs_.clear();
    options.around_forward(context, inputs, hook_outputs_, [this, &context](const Tensors& in, Tensors& out) {
      const Tensors& made = run_forward(context, in);
      out.clear();
      for (const Tensor& tensor : made) out.add(tensor);
    });
  };
  meter_.measure(
      StageMeter::Track::computing, &meter_.totals.busy,
      [&] { return StageMeter::Span{"forward", "stage", arguments(context)}; }, work);
  return *outputs;
}

const Tensors& LayerChunk::run_forward(const Context& context, const Tensors& inputs) {
  const Tensors* flowing = &inputs;
  for (Member& member : members_) {
    streams_.switch_to(member.stream);
    const bool recomputed = context.slot && !member.checkpoints.empty();
    if (recomputed) member.checkpoints[*context.slot].pack({}, *flowing, nothing_);
    call(member, Pass::forward, context, recomputed ? std::nullopt : context.slot, *flowing);
    if (recomputed && *context.slot < std::ssize(member.samples))
      member.samples[*context.slot].take(member.outputs, member.stream);
    flowing = &member.outputs;
  }
  streams_.switch_to(streams_.home());
  return *flowing;
}

Context LayerChunk::held_context(int micro_batch) {
  const int slot = micro_batch % position_.slots;
  Packet& held = held_[slot];
  held.unpack();
  return {.parameters = held.parameters(),
          .step = held.label().step,
          .micro_batch = micro_batch,
          .is_last_backward = micro_batch + 1 == held.label().micro_batches};
}

const Tensors& LayerChunk::backward(int micro_batch, const Tensors& gradients) {
  const int slot = micro_batch % position_.slots;
  const Context context = held_context(micro_batch);
  const Tensors* flowing = &gradients;
  const auto work = [&] {
    for (Member& member : std::views::reverse(members_)) {
      streams_.switch_to(member.stream);
      const bool recomputed = !member.checkpoints.empty();
      if (recomputed) recompute(member, context, slot);
      call(member, Pass::backward, context, recomputed ? 0 : slot, *flowing);
      if (member.weights == Weights::after_backward) {
        call(member, Pass::backward_weights, context, recomputed ? 0 : slot, nothing_);
      }
      if (recomputed) member.checkpoints[slot].release(member.stream);
      flowing = &member.gradients;
    }
    streams_.switch_to(streams_.home());
  };
  meter_.measure(
      StageMeter::Track::computing, &meter_.totals.busy,
      [&] { return StageMeter::Span{"backward", "stage", arguments(context)}; }, work);
  return *flowing;
}

void LayerChunk::backward_weights(int micro_batch) {
  if (std::ranges::count(members_, Weights::deferred, &Member::weights) == 0) return;
  const Context context = held_context(micro_batch);
  const auto work = [&] {
    for (Member& member : std::views::reverse(members_)) {
      if (member.weights != Weights::deferred) continue;
      streams_.switch_to(member.stream);
      call(member, Pass::backward_weights, context, micro_batch % position_.slots, nothing_);
    }
    streams_.switch_to(streams_.home());
  };
  meter_.measure(
      StageMeter::Track::computing, &meter_.totals.busy,
      [&] { return StageMeter::Span{"backward_weights", "stage", arguments(context)}; }, work);
}

void LayerChunk::recompute(Member& member, const Context& context, int slot) {
  member.checkpoints[slot].unpack();
  call(member, Pass::recompute, context, 0, member.checkpoints[slot].tensors());
  if (slot >= std::ssize(member.samples)) return;
  const bool is_same = member.samples[slot].matches(member.outputs, member.stream);
  if (streams_.cuda() != nullptr) member.samples.clear();
  if (is_same) return;
  calling_ = &member;
  throw_error(ErrorCode::contract_violation,
              "its outputs differ from those of its forward pass, so its gradients would be wrong. Seed any "
              "randomness from Context::step and Context::micro_batch, or do not give it Recompute::full.");
}

void LayerChunk::call(Member& member, Pass pass, const Context& context, std::optional<int> slot,
                      const Tensors& in) {
  const Pass last_pass = member.weights == Weights::in_backward ? Pass::backward : Pass::backward_weights;
  const bool is_last = context.is_last_backward && pass == last_pass;
  const Context own{context.parameters, context.step, context.micro_batch, slot, member.stream, is_last};
  const auto describe = [&] {
    StageMeter::Span span{member.name, name_in(pass_names, pass), arguments(context)};
    span.arguments.insert(span.arguments.end(),
                          {{"layer", member.place.index},
                           {.name = "kind", .text = name_in(layer_kind_names, member.kind)},
                           {.name = "recompute", .text = to_string(member.place.recompute)}});
    return span;
  };
  calling_ = &member;
  pass_ = pass;
  meter_.measure(StageMeter::Track::computing, nullptr, describe, [&] {
    if (pass == Pass::backward_weights) return member.layer->backward_weights(own);
    Tensors& out = pass == Pass::backward ? member.gradients : member.outputs;
    out.clear();
    pass == Pass::backward ? member.layer->backward(own, in, out) : member.layer->forward(own, in, out);
  });
  calling_ = nullptr;
}

std::vector<TraceArgument> LayerChunk::arguments(const Context& context) const {
  return {{"stage", position_.stage},
          {"step", context.step},
          {"micro_batch", context.micro_batch},
          {"chunk", position_.chunk}};
}

std::string LayerChunk::interrupted() const {
  if (calling_ == nullptr) return {};
  return fmt::format(" in the {}{} of layer {} ({})", name_in(pass_names, pass_),
                     pass_ == Pass::factory ? "" : " pass", calling_->place.index, quote(calling_->name));
}

}  // namespace collectives::detail
