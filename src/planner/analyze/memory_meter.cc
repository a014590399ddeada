// Weights are allocated before the profiler starts, so no event shows them. A weight that trains is as large
// as its gradient, which the backward pass allocates. Any other shows only in its operator's shapes.
#include "planner/analyze/memory_meter.h"

#include <map>
#include <set>

namespace collectives::detail {
namespace {

using pipeline::LayerKind;

/// The accelerators on which the layers allocate, or else the host.
std::set<MemoryDevice> find_devices(const Allocations& blocks, const StepWork& work, const CallIndex& index,
                                    bool launches) {
  std::set<MemoryDevice> devices;
  for (const Allocation& block : blocks) {
    if (devices.contains(block.device)) continue;
    const std::int64_t span = index.at(block.thread, block.start);
    if (span >= 0 && span < std::ssize(work.calls)) devices.insert(block.device);
  }
  if (launches || devices.size() > 1) devices.erase(host_memory);
  return devices;
}

class MemoryMeter {
 public:
  MemoryMeter(const Trace& trace, const StepWork& work, const CallIndex& index, const BackwardTimes& backward,
              Nanos from)
      : trace_(trace),
        work_(work),
        index_(index),
        process_(trace.process_of(work.spans.front().thread)),
        from_(from),
        result_{.optimizer = OptimizerState(trace, process_)} {
    for (const GradientNode& node : trace.gradient_nodes) {
      if (trace.process_of(node.thread) == process_) backward_.push_back(node);
    }
    keep_outermost(backward_);
    for (const GradientNode& node : backward_) backward_starts_.push_back(node.start);
    std::ranges::sort(backward_starts_);
    backward.visit_nodes(index, process_, [&](const GradientNode& node, std::size_t span, Nanos made) {
      if (work.places[span] == StepWork::nowhere) return;
      nodes_.push_back(
          {node.start, node.end, made, static_cast<std::uint32_t>(span), node.thread, node.sequence < 0});
    });
    result_.trains = !nodes_.empty();
    result_.places.resize(work.count_places());
    if (result_.trains) {
      for (LayerMemory& place : result_.places) place.activations = 0;
    }
  }

  StepMemory measure(const Allocations& blocks, const std::set<MemoryDevice>& devices) {
    double older = 0;
    for (const MemoryDevice device : devices) {
      const auto baseline = trace_.memory.baselines.find({process_, device});
      if (baseline != trace_.memory.baselines.end()) older += static_cast<double>(baseline->second.bytes);
    }
    for (const Allocation& block : blocks) {
      if (!devices.contains(block.device)) continue;
      if (block.start == -max_trace_time) older -= block.bytes;
      if (!sort_block(block) && block.device != host_memory) held_.add(block);
    }
    settle_gradients();
    add_frozen_weights();
    find_outputs();
    merge_recomputed_calls();
    for (const OptionSign& sign : trace_.memory.option_signs) {
      if (trace_.process_of(sign.thread) == process_ && place_at(sign.thread, sign.time) == nullptr &&
          running_at(backward_, sign.thread, sign.time) == nullptr) {
        result_.optimizer.notice(sign);
      }
    }
    temporary_.sum_up();
    held_.sum_up();
    result_.temporary = temporary_.peak_from(from_);
    if (!devices.contains(host_memory)) result_.held = older + held_.peak_from(from_);
    for (const Label& label : trace_.names.labels) {
      result_.is_sharded |=
          label.text.starts_with("FSDP::") || label.text.starts_with("FullyShardedDataParallel");
      result_.has_buckets |= label.text.starts_with("DistributedDataParallel");
    }
    return std::move(result_);
  }

 private:
  /// A gradient node of a layer.
  struct Node {
    Nanos start = 0;
    Nanos end = 0;
    /// When its forward operator ran, and in which of the spans.
    Nanos made = 0;
    std::uint32_t span = 0;
    ThreadId thread = 0;
    /// It stores the gradient of a weight, or adds it to the stored one.
    bool accumulates = false;
  };

  struct NodeBlock {
    const Allocation* block;
    const Node* node;
  };

  LayerMemory& place_of(std::size_t span) { return result_.places[work_.places[span]]; }

  LayerMemory* place_at(ThreadId thread, Nanos time) {
    const std::int64_t span = index_.at(thread, time);
    return span < 0 || work_.places[span] == StepWork::nowhere ? nullptr : &place_of(span);
  }

  LayerKind kind_of(const Node& node) const {
    const std::size_t place = work_.places[node.span];
    if (place < work_.calls.size()) return *trace_.names.labels[work_.spans[place].label].kind;
    return work_.is_before_body(place) ? LayerKind::head : LayerKind::tail;
  }

  void add_temporary(const Allocation& block, Nanos end) {
    if (block.start >= from_) temporary_.add(block.start, end, block.bytes);
  }

  /// Returns whether the block is an activation that the forward pass keeps.
  bool sort_block(const Allocation& block) {
    const std::int64_t span = index_.at(block.thread, block.start);
    const bool is_placed = span >= 0 && work_.places[span] != StepWork::nowhere;
    if (is_placed && work_.spans[span].pass == LayerPass::recompute) {
      LayerMemory& place = place_of(span);
      if (place.activations && block.end >= work_.spans[span].end()) *place.activations += block.bytes;
    } else if (running_at(backward_, block.thread, block.start) != nullptr) {
      sort_backward_block(block);
      return false;
    } else if (is_placed) {
      if (span < std::ssize(work_.calls) && block.end >= work_.spans[span].end()) {
        const Allocation*& last = last_results_.try_emplace(span, &block).first->second;
        if (std::pair(block.start, block.bytes) > std::pair(last->start, last->bytes)) last = &block;
      }
      const auto next = std::ranges::upper_bound(backward_starts_, block.start);
      if (result_.trains && next != backward_starts_.end() && block.end >= *next) {
        *place_of(span).activations += block.bytes;
        return true;
      }
    } else if (result_.optimizer.claim(block)) {
      return false;
    }
    add_temporary(block, block.end);
    return false;
  }

  /// A weight's gradient outlives the backward pass, or is freed once it has been added to the stored one.
  void sort_backward_block(const Allocation& block) {
    const Node* const maker = running_at(nodes_, block.thread, block.start);
    const Node* const taker = running_at(nodes_, block.freeing_thread, block.end);
    const bool outlives = running_at(backward_, block.freeing_thread, block.end) == nullptr;
    // From the second micro-batch on, a new gradient lies beside the stored one for a moment.
    add_temporary(block, maker != nullptr && outlives ? maker->end : block.end);
    if (maker == nullptr) return;
    if (maker->accumulates) {
      if (outlives) copies_.push_back({&block, maker});
    } else if (outlives || (taker != nullptr && taker->accumulates)) {
      add_gradient({&block, maker});
      if (!outlives) fed_.insert(taker);
      if (kind_of(*maker) != LayerKind::body) end_gradients_[kind_of(*maker)].insert(block.bytes);
    } else if (taker != nullptr && kind_of(*taker) == LayerKind::head && kind_of(*maker) != LayerKind::body) {
      absorbed_.push_back({&block, maker});
    } else {
      flowing_.add(block);
    }
  }

  void add_gradient(const NodeBlock& gradient) {
    const auto& [block, node] = gradient;
    LayerMemory& place = place_of(node->span);
    place.gradients += block->bytes;
    *place.weights += block->bytes;
    const WeightUse* const use =
        running_at(trace_.memory.weight_uses, work_.spans[node->span].thread, node->made);
    if (use != nullptr) trained_bytes_[use] += block->bytes;
  }

  /// Autograd adds the tail's and the head's gradient of a tied weight into one, in the head's node. On two
  /// stages each end needs its own, so the one that was absorbed is found by its size.
  void settle_gradients() {
    for (const NodeBlock& copy : copies_) {
      if (!fed_.contains(copy.node)) add_gradient(copy);
    }
    for (const NodeBlock& part : absorbed_) {
      // CUDA's allocator leaves up to 1 MiB of slack in a block above that size.
      constexpr double large = 1 << 20;
      const double bytes = part.block->bytes;
      const double slack = part.block->device != host_memory && bytes > large ? large : 0;
      const std::set<double>& others =
          end_gradients_[kind_of(*part.node) == LayerKind::head ? LayerKind::tail : LayerKind::head];
      if (const auto other = others.lower_bound(bytes - slack);
          other == others.end() || *other > bytes + slack) {
        flowing_.add(*part.block);
        continue;
      }
      add_gradient(part);
      place_of(part.node->span).tied += bytes;
    }
  }

  void add_frozen_weights() {
    for (const WeightUse& use : trace_.memory.weight_uses) {
      LayerMemory* const place = place_at(use.thread, use.start);
      if (place == nullptr) continue;
      const auto trained = trained_bytes_.find(&use);
      const double gradients = trained == trained_bytes_.end() ? 0 : trained->second;
      if (use.bytes == unknown_bytes) {
        result_.lacks_shapes = true;
        if (gradients == 0) place->weights.reset();
      } else if (place->weights) {
        *place->weights += std::max(static_cast<double>(use.bytes) - gradients, 0.0);
      }
    }
  }

  /// An output is as large as the gradients that are under way when the layer's backward pass begins. Some
  /// outputs get none, so the last block that the call leaves behind counts if it is larger.
  void find_outputs() {
    flowing_.sum_up();
    std::map<std::size_t, Nanos> starts;
    for (const Node& node : nodes_) {
      Nanos& start = starts.try_emplace(work_.places[node.span], node.start).first->second;
      start = std::min(start, node.start);
    }
    for (const auto& [place, start] : starts) result_.places[place].output = flowing_.at(start);
    for (const auto& [call, block] : last_results_) {
      LayerMemory& place = result_.places[call];
      place.output = std::max(place.output, block->bytes);
    }
  }

  /// A layer that runs again allocates what it would have kept. Under a reentrant checkpoint, the gradients
  /// are of the second run too.
  void merge_recomputed_calls() {
    std::map<LabelId, std::vector<std::size_t>> waiting;
    for (std::size_t call = 0; call < work_.calls.size(); ++call) {
      const NamedSpan& span = work_.spans[call];
      std::vector<std::size_t>& forwards = waiting[span.label];
      if (span.pass == LayerPass::forward) forwards.push_back(call);
      if (span.pass != LayerPass::recompute || forwards.empty()) continue;
      LayerMemory& first = place_of(forwards.back());
      forwards.pop_back();
      LayerMemory again = result_.places[call];
      if (again.gradients > 0) {
        first.weights = first.gradients;
      } else {
        again.weights = 0;
      }
      first.add(again);
    }
  }

  const Trace& trace_;
  const StepWork& work_;
  const CallIndex& index_;
  std::uint16_t process_;
  Nanos from_;
  StepMemory result_;
  /// The outermost gradient nodes, whether or not they are a layer's.
  std::deque<GradientNode> backward_;
  std::vector<Nanos> backward_starts_;
  std::deque<Node> nodes_;
  /// Gradients that were copied to be stored, and the nodes that freed the original, which counts instead.
  std::vector<NodeBlock> copies_;
  std::set<const Node*> fed_;
  /// Blocks of the head and the tail that end in the head's nodes, and the sizes of those ends' gradients.
  std::vector<NodeBlock> absorbed_;
  std::map<LayerKind, std::set<double>> end_gradients_;
  std::map<const WeightUse*, double> trained_bytes_;
  /// By call.
  std::map<std::size_t, const Allocation*> last_results_;
  /// The gradients of activations.
  LiveBytes flowing_;
  LiveBytes temporary_;
  LiveBytes held_;
};

}  // namespace

std::optional<StepMemory> measure_memory(const Trace& trace, const Allocations& blocks, StepWork& work,
                                         const BackwardTimes& backward, bool launches, Nanos from) {
  const CallIndex index(work.spans);
  const std::set<MemoryDevice> devices = find_devices(blocks, work, index, launches);
  if (devices.empty()) return std::nullopt;
  return MemoryMeter(trace, work, index, backward, from).measure(blocks, devices);
}

}  // namespace collectives::detail
