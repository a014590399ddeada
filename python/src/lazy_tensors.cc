#include "lazy_tensors.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"

namespace collectives::pytorch {
namespace {

struct ConjugateMark final : c10::BackendMeta {
  explicit ConjugateMark(at::Tensor tensor) : conjugate(std::move(tensor)) {}

  at::Tensor conjugate;
};

bool goes_to_this_backend(c10::DispatchKeySet keys, std::span<c10::IValue> arguments) {
  if (keys.highestBackendKey() != c10::BackendComponent::CPUBit) return false;
  return std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    if (!argument.isObject() ||
        argument.type() != c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>())
      return false;
    const auto group = argument.toCustomClass<c10d::ProcessGroup>();
    return group->hasBackendForDeviceType(at::kCPU) &&
           group->getBackend(at::kCPU)->getBackendName() == TorchBackend::name;
  });
}

at::Tensor resolved(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) return at::zeros({}, tensor.options()).expand(tensor.sizes());
  return tensor.resolve_conj().resolve_neg();
}

/// This kernel takes the place of PyTorch's fallback for `key`, so other backends get copies from here.
template <c10::DispatchKey key>
void pass_through(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (!goes_to_this_backend(keys, arguments)) {
    for (c10::IValue& argument : arguments) {
      if (argument.isTensor()) {
        argument = resolved(argument.toTensor());
      } else if (argument.isTensorList()) {
        Tensors tensors = argument.toTensorVector();
        std::ranges::transform(tensors, tensors.begin(), resolved);
        argument = std::move(tensors);
      }
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

template <c10::DispatchKey key>
void register_for_all_operations() {
  // Destroying it would undo the registrations.
  static auto* const library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("c10d::")) continue;
    library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<pass_through<key>>());
  }
}

}  // namespace

void pass_lazy_tensors_through() {
  register_for_all_operations<c10::DispatchKey::Conjugate>();
  register_for_all_operations<c10::DispatchKey::Negative>();
  register_for_all_operations<c10::DispatchKey::ZeroTensor>();
}

at::Tensor real_view_of_conjugate(const at::Tensor& conjugate) {
  at::Tensor view = at::view_as_real(conjugate.conj());
  view.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<ConjugateMark>(conjugate));
  return view;
}

const at::Tensor* conjugate_behind(const at::Tensor& tensor) {
  const auto* mark = dynamic_cast<const ConjugateMark*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return mark != nullptr ? &mark->conjugate : nullptr;
}

}  // namespace collectives::pytorch
