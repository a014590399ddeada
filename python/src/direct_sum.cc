#include "direct_sum.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "interpreter.h"

namespace collectives::pytorch {
namespace {

void sum(c10d::Backend& backend, at::Tensor tensor) {
  Tensors tensors;
  tensors.push_back(std::move(tensor));
  c10d::AllreduceOptions options;
  options.asyncOp = false;
  if (const auto work = backend.allreduce(tensors, options)) work->wait();
}

}  // namespace

pybind11::object sum_in_place(TorchBackend& backend, pybind11::object tensor) {
  sum(backend, tensor_of(tensor));
  return tensor;
}

void sum_in_named_group(const at::Tensor& tensor, const std::string& group) {
  sum(*c10d::resolve_process_group(group)->getBackend(at::kCPU), tensor);
}

}  // namespace collectives::pytorch
