#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "errors.h"
#include "lazy_tensors.h"

namespace collectives::pytorch {
namespace {

std::optional<DataType> same_type(at::ScalarType scalar) {
  switch (scalar) {
    case at::kChar:
      return DataType::int8;
    case at::kByte:
    case at::kBool:
      return DataType::uint8;
    case at::kInt:
      return DataType::int32;
    case at::kUInt32:
      return DataType::uint32;
    case at::kLong:
      return DataType::int64;
    case at::kUInt64:
      return DataType::uint64;
    case at::kFloat8_e4m3fn:
      return DataType::float8_e4m3;
    case at::kFloat8_e5m2:
      return DataType::float8_e5m2;
    case at::kHalf:
    case at::kComplexHalf:
      return DataType::float16;
    case at::kBFloat16:
      return DataType::bfloat16;
    case at::kFloat:
    case at::kComplexFloat:
      return DataType::float32;
    case at::kDouble:
    case at::kComplexDouble:
      return DataType::float64;
    default:
      return std::nullopt;
  }
}

ReduceOp same_op(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
      return ReduceOp::sum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::avg;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::product;
    case c10d::ReduceOp::MIN:
      return ReduceOp::min;
    case c10d::ReduceOp::MAX:
      return ReduceOp::max;
    case c10d::ReduceOp::BAND:
      return ReduceOp::bit_and;
    case c10d::ReduceOp::BOR:
      return ReduceOp::bit_or;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::bit_xor;
    default:
      fail("the reduction is number ", static_cast<int>(op),
           ", but must be SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR or PREMUL_SUM");
  }
}

double factor_of(const c10d::ReduceOp& op) {
  require(op.supplement_ != nullptr, "PREMUL_SUM has no factor; write ReduceOp.PREMUL_SUM(factor)");
  const auto& premul = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return premul.tensor_factor.defined() ? premul.tensor_factor.item<double>() : premul.double_factor;
}

/// Whether its bytes are already those of `scalar`s in row-major order.
bool is_plain(const at::Tensor& tensor, at::ScalarType scalar) {
  return tensor.scalar_type() == scalar && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && conjugate_behind(tensor) == nullptr;
}

bool has_its_memory(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return true;
  return tensor.has_storage() && tensor.storage().data() != nullptr &&
         tensor.storage().nbytes() >= at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                                       tensor.element_size(),
                                                                       tensor.storage_offset());
}

/// Turns what `tensor` shows into the values that it stands for, or back, in a copy of it.
void fix_signs(const at::Tensor& copy, const at::Tensor& tensor) {
  if (conjugate_behind(tensor) != nullptr) copy.select(-1, 1).neg_();
}

}  // namespace

std::vector<std::size_t> Wire::counts_of(at::TensorList tensors) const {
  std::vector<std::size_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(count_of(tensor));
  return counts;
}

Wire wire_of(at::ScalarType scalar) {
  const DataType type = same_type(scalar).value_or(DataType::uint8);
  return {scalar, type, c10::elementSize(scalar) / size_of(type)};
}

Reduction reduction_of(at::ScalarType scalar, const c10d::ReduceOp& op) {
  Reduction reduction{wire_of(scalar), same_op(op.op_), std::nullopt};
  const bool adds = reduction.op == ReduceOp::sum || reduction.op == ReduceOp::avg;
  const bool bitwise = reduction.op == ReduceOp::bit_and || reduction.op == ReduceOp::bit_or ||
                       reduction.op == ReduceOp::bit_xor;
  const bool integral = c10::isIntegralType(scalar, true);
  require(adds || !c10::isComplexType(scalar), "the reduction is ", to_string(reduction.op),
          ", but complex tensors take only SUM, AVG and PREMUL_SUM");
  require(integral || !bitwise, to_string(reduction.op), " needs integers or bool, but the type is ", scalar);
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    require(!integral, "PREMUL_SUM needs floating-point or complex tensors, but the type is ", scalar);
    reduction.factor = factor_of(op);
  }
  if (scalar == at::kBool) {
    require(reduction.op != ReduceOp::avg, "bool tensors have no AVG; convert them to a number type first");
    // In PyTorch, True + True is True.
    if (adds) reduction.op = ReduceOp::max;
  } else if (scalar == at::kShort || scalar == at::kUInt16) {
    reduction.wire = wire_of(at::kInt);
  } else if (c10::isFloat8Type(scalar) && !same_type(scalar)) {
    reduction.wire = wire_of(at::kFloat);
  } else {
    require(same_type(scalar).has_value(), "tensors of type ", scalar, " can be moved, but not reduced");
  }
  return reduction;
}

void check_tensors(at::TensorList tensors, at::ScalarType scalar) {
  for (const at::Tensor& tensor : tensors) {
    require(tensor.layout() == at::kStrided, "a tensor's layout is ", tensor.layout(),
            ", but sparse tensors go only into all_reduce, in COO layout; call to_dense()");
    require(!tensor.is_quantized() && !tensor.is_nested(),
            "the collectives backend takes no quantized or nested tensors; pass their plain values");
    require(tensor.is_cpu(), "a tensor is on ", tensor.device(),
            ", but the collectives backend takes CPU tensors; use \"cpu:collectives,cuda:nccl\"");
    require(has_its_memory(tensor), "a tensor of ", tensor.numel(),
            " elements has no memory for them; its storage was freed, or it only wraps another tensor");
    require(tensor.scalar_type() == scalar, "the tensors have the types ", scalar, " and ",
            tensor.scalar_type(), ", but must have one type");
  }
}

Packed::Packed(at::TensorList tensors, const Wire& wire) : tensors_(tensors), wire_(wire) {
  bool in_one_piece = true;
  const std::size_t element_bytes = c10::elementSize(wire.scalar);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    in_one_piece = in_one_piece && is_plain(tensor, wire.scalar);
    if (in_one_piece) {
      auto* const start = static_cast<std::byte*>(tensor.data_ptr());
      if (elements_ == 0) data_ = start;
      in_one_piece = start == data_ + elements_ * element_bytes;
    }
    elements_ += tensor.numel();
  }
  if (!in_one_piece || reinterpret_cast<std::uintptr_t>(data_) % size_of(wire.type) != 0) allocate();
}

Packed Packed::input(at::TensorList tensors, const Wire& wire) {
  Packed packed(tensors, wire);
  if (packed.copy_.defined()) packed.fill();
  return packed;
}

Packed Packed::input(at::TensorList tensors, const Reduction& reduction) {
  if (!reduction.factor) return input(tensors, reduction.wire);
  Packed packed(tensors, reduction.wire);
  if (!packed.copy_.defined()) packed.allocate();
  packed.fill();
  packed.copy_.mul_(*reduction.factor);
  return packed;
}

Packed Packed::output(at::TensorList tensors, const Wire& wire) { return {tensors, wire}; }

void Packed::keep_apart(const Packed& output, std::optional<std::ptrdiff_t> in_place) {
  const auto distance =
      reinterpret_cast<std::intptr_t>(output.data_) - reinterpret_cast<std::intptr_t>(data_);
  const bool overlaps = distance < static_cast<std::intptr_t>(buffer().size_bytes()) &&
                        -distance < static_cast<std::intptr_t>(output.buffer().size_bytes());
  if (!overlaps || (in_place && distance == *in_place * static_cast<std::ptrdiff_t>(size_of(wire_.type))))
    return;
  allocate();
  fill();
}

void Packed::allocate() {
  copy_ = at::empty({static_cast<std::int64_t>(elements_)}, at::TensorOptions(wire_.scalar));
  data_ = static_cast<std::byte*>(copy_.data_ptr());
}

void Packed::fill() {
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors_) {
    if (tensor.numel() == 0) continue;
    if (is_plain(tensor, wire_.scalar)) {
      std::memcpy(data_ + offset * tensor.element_size(), tensor.const_data_ptr(), tensor.nbytes());
    } else {
      fix_signs(copy_.narrow(0, offset, tensor.numel()).view(tensor.sizes()).copy_(tensor), tensor);
    }
    offset += tensor.numel();
  }
}

void Packed::unpack() const {
  if (!copy_.defined()) return;
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors_) {
    if (tensor.numel() == 0) continue;
    if (is_plain(tensor, wire_.scalar)) {
      std::memcpy(tensor.data_ptr(), data_ + offset * tensor.element_size(), tensor.nbytes());
    } else {
      const at::Tensor part = copy_.narrow(0, offset, tensor.numel()).view(tensor.sizes());
      fix_signs(part, tensor);
      tensor.copy_(part);
    }
    offset += tensor.numel();
  }
}

}  // namespace collectives::pytorch
