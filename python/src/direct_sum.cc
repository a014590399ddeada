#include "direct_sum.h"

#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace collectives::pytorch {
namespace {

/// PyTorch's own conversion is in libtorch_python, which the module does not link to.
at::Tensor tensor_of(pybind11::handle object) {
  // Both are kept for good, because static objects outlive the interpreter.
  static const pybind11::handle type =
      pybind11::object(pybind11::module_::import("torch").attr("Tensor")).release();
  static const pybind11::handle address = pybind11::object(type.attr("_cdata")).release();
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) == 0) {
    throw pybind11::type_error(c10::str("a torch.Tensor is needed, not ", Py_TYPE(object.ptr())->tp_name));
  }
  const auto number = pybind11::reinterpret_steal<pybind11::object>(
      Py_TYPE(address.ptr())->tp_descr_get(address.ptr(), object.ptr(), nullptr));
  void* const implementation = number ? PyLong_AsVoidPtr(number.ptr()) : nullptr;
  if (implementation == nullptr) throw pybind11::error_already_set();
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      static_cast<c10::TensorImpl*>(implementation)));
}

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
