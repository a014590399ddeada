#include <collectives/layer.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"

namespace collectives::pipeline {

using detail::throw_invalid;

void Tensors::add(Buffer data, std::span<const std::int64_t> shape) {
  std::size_t count = std::ranges::count(shape, 0) == 0 ? 1 : 0;
  const bool wrong = std::ranges::any_of(shape, [&](std::int64_t size) {
    return size < 0 || __builtin_mul_overflow(count, static_cast<std::size_t>(size), &count);
  });
  if (wrong || count != data.count()) {
    throw_invalid("a tensor's shape is [{}], but the sizes must be 0 or more and multiply to its {} elements",
                  fmt::join(shape, ", "), data.count());
  }
  if (size_of(data.type()) == 0) {
    throw_invalid("a tensor's type is {}, which is no DataType", static_cast<int>(data.type()));
  }
  if (data.data() == nullptr && count != 0)
    throw_invalid("a tensor of {} elements has a null pointer", count);
  Tensor tensor{data};
  if (!spare_shapes_.empty()) {
    tensor.shape = std::move(spare_shapes_.back());
    spare_shapes_.pop_back();
  }
  tensor.shape.assign(shape.begin(), shape.end());
  tensors_.push_back(std::move(tensor));
  spare_shapes_.reserve(tensors_.capacity());
}

void Tensors::add(Buffer data, std::initializer_list<std::int64_t> shape) { add(data, std::span(shape)); }

void Tensors::add(Buffer data) { add(data, {static_cast<std::int64_t>(data.count())}); }

void Tensors::add(const Tensor& tensor) {
  std::shared_ptr<void> owner = tensor.owner;  // `tensor` may be one of this list, and about to move
  add(tensor.data, tensor.shape);
  tensors_.back().owner = std::move(owner);
}

void Tensors::clear() noexcept {
  // Last first, so that each place gets its own shape's memory back.
  for (; !tensors_.empty(); tensors_.pop_back()) {
    if (spare_shapes_.size() < spare_shapes_.capacity()) {
      spare_shapes_.push_back(std::move(tensors_.back().shape));
    }
  }
}

const Tensor& Tensors::operator[](std::size_t index) const {
  if (index >= size()) throw_invalid("there is no tensor {} in a list of {}", index, size());
  return tensors_[index];
}

Buffer Tensors::on_cpu(std::size_t index, DataType type) const {
  const Buffer data = (*this)[index].data;
  if (data.type() != type || data.device().is_cuda()) {
    throw_invalid("tensor {} is {} on the {}, not {} on the CPU", index, to_string(data.type()),
                  data.device().is_cuda() ? "GPU" : "CPU", to_string(type));
  }
  return data;
}

void Layer::backward(const Context& /*context*/, const Tensors& /*output_gradients*/,
                     Tensors& /*input_gradients*/) {
  throw_invalid("the layer has no backward(), so it runs only forward-only schedules");
}

void Layer::backward_weights(const Context& /*context*/) {
  throw_invalid("the layer's splits_backward() is true, but it has no backward_weights()");
}

}  // namespace collectives::pipeline
