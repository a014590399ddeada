// What a pipeline runs. Link to collectives::pipeline.
#pragma once

#include <collectives/plan.h>
#include <collectives/tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace collectives::pipeline {

/// A list of tensors. It copies no elements, and filling it again after clear() allocates nothing.
class Tensors {
 public:
  /// The sizes must multiply to data.count(), or it is invalid_argument.
  void add(Buffer data, std::span<const std::int64_t> shape);
  void add(Buffer data, std::initializer_list<std::int64_t> shape);
  /// With one dimension.
  void add(Buffer data);
  void add(const Tensor& tensor);
  template <TemporaryRange R>
  void add(R&& data, std::initializer_list<std::int64_t> shape = {}) = delete;
  void clear() noexcept;

  /// Throws invalid_argument past the end.
  const Tensor& operator[](std::size_t index) const;
  /// The elements of a tensor on the CPU. Another type or device is invalid_argument.
  template <Element T>
  std::span<T> values(std::size_t index) const {
    const Buffer data = on_cpu(index, data_type_of<T>());
    return {static_cast<T*>(data.data()), data.count()};
  }

  std::size_t size() const noexcept { return tensors_.size(); }
  bool empty() const noexcept { return tensors_.empty(); }
  std::vector<Tensor>::const_iterator begin() const noexcept { return tensors_.begin(); }
  std::vector<Tensor>::const_iterator end() const noexcept { return tensors_.end(); }

 private:
  Buffer on_cpu(std::size_t index, DataType type) const;

  std::vector<Tensor> tensors_;
  std::vector<std::vector<std::int64_t>> spare_shapes_;
};

/// The micro-batch that a layer is called for.
struct Context {
  /// What the first rank sent along for every layer to read, on the CPU.
  const Tensors& parameters;
  std::int64_t step = 0;
  int micro_batch = 0;
  /// Where the layer keeps what backward() and backward_weights() need, below LayerSetup::slots. A forward()
  /// without one has no backward() and keeps nothing. No other micro-batch gets the slot in between.
  std::optional<int> slot{};
  /// On a GPU stage, the inputs are ready in this stream's order, and the outputs must be.
  Stream stream{};
  /// True in one call for each layer and Pipeline::run(): the one that completes the gradients of its
  /// weights. That is its last backward_weights() if it splits its backward pass, and otherwise its last
  /// backward().
  bool is_last_backward = false;
};

/// A layer may overwrite its inputs and pass them on, but must copy what it needs after the call. Its outputs
/// must stay as they are until its next call. `outputs` and `input_gradients` start empty.
class Layer {
 public:
  virtual ~Layer() = default;

  /// Tensors from another stage are on this stage's device, except those that a GPU stage had on the CPU.
  virtual void forward(const Context& context, const Tensors& inputs, Tensors& outputs) = 0;
  /// Gets what the next layer's backward() gave. The last layer, which computes the loss, gets nothing.
  /// The default throws.
  virtual void backward(const Context& context, const Tensors& output_gradients, Tensors& input_gradients);
  /// A stream of the layer's own, which the pipeline orders with its neighbours' and passes as
  /// Context::stream. It is asked once. The default is the stage's.
  virtual std::optional<Stream> stream() const { return std::nullopt; }

  /// Whether backward() leaves the gradients of the weights to backward_weights(). It is asked once.
  virtual bool splits_backward() const { return false; }
  /// Follows each backward() of a layer that splits, with the same slot and in the same order of
  /// micro-batches: later under Schedule::zero_bubble, and otherwise at once. It must leave the layer's
  /// outputs and `input_gradients` as they are. The default throws.
  virtual void backward_weights(const Context& context);
};

/// What a layer is built for.
struct LayerSetup {
  /// Its place in the whole list of layers.
  int index = 0;
  Device device = Device::cpu();
  /// The stage's stream.
  Stream stream{};
  Recompute recompute = Recompute::none;
  /// How many micro-batches it has to keep state for at once; 0 without a backward pass.
  int slots = 0;
};

enum class LayerKind { head, body, tail };

/// A model is a list of these: any head layers, the body, and any tail layers.
struct LayerSpec {
  /// For traces and errors. Layers that do the same work share a name, such as "decoder".
  std::string name{};
  /// Called on the layer's own rank only.
  std::function<std::unique_ptr<Layer>(const LayerSetup&)> make{};
  LayerKind kind = LayerKind::body;
};

}  // namespace collectives::pipeline
