// How PyTorch's tensors, types and reductions become the library's.
#pragma once

#include <ATen/core/Tensor.h>
#include <collectives/buffer.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

namespace collectives::pytorch {

using Tensors = std::vector<at::Tensor>;

/// The form in which a tensor's elements travel.
struct Wire {
  /// What they are converted to first. Usually that is their own type.
  at::ScalarType scalar;
  DataType type;
  /// How many of `type` make one `scalar`.
  std::size_t parts;

  std::size_t count_of(const at::Tensor& tensor) const { return tensor.numel() * parts; }
  std::vector<std::size_t> counts_of(at::TensorList tensors) const;
};

/// For elements that are only moved.
Wire wire_of(at::ScalarType scalar);

struct Reduction {
  Wire wire;
  ReduceOp op;
  /// PREMUL_SUM's.
  std::optional<double> factor;
};

/// Throws if the reduction means nothing for the type.
Reduction reduction_of(at::ScalarType scalar, const c10d::ReduceOp& op);

/// Throws unless all are dense CPU tensors of type `scalar`.
void check_tensors(at::TensorList tensors, at::ScalarType scalar);

/// Tensors as one buffer, each in row-major order. It is their own memory if they already lie that way,
/// and otherwise a copy. It borrows the list.
class Packed {
 public:
  static Packed input(at::TensorList tensors, const Wire& wire);
  /// Also applies the reduction's factor, to a copy.
  static Packed input(at::TensorList tensors, const Reduction& reduction);
  static Packed output(at::TensorList tensors, const Wire& wire);

  Buffer buffer() const { return {data_, elements_ * wire_.parts, wire_.type}; }
  /// Makes an input a copy if it overlaps `output`, unless the output starts `in_place` counts after it,
  /// which is the one overlap that the operation takes.
  void keep_apart(const Packed& output, std::optional<std::ptrdiff_t> in_place = {});
  /// Writes a copy back to the tensors. It may be called only once.
  void unpack() const;

 private:
  Packed(at::TensorList tensors, const Wire& wire);

  void allocate();
  void fill();

  at::TensorList tensors_;
  Wire wire_;
  std::size_t elements_ = 0;
  std::byte* data_ = nullptr;
  at::Tensor copy_;
};

}  // namespace collectives::pytorch
