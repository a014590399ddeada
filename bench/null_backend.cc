// A c10d backend whose all_reduce does nothing and returns no work. What a call of it takes is PyTorch's own
// share of every backend's time.
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace {

class NullBackend final : public c10d::Backend {
 public:
  using Backend::Backend;

  const std::string getBackendName() const override { return "null"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<Options>("null"); }
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*opts*/) override {
    return {};
  }
};

}  // namespace

PYBIND11_MODULE(null_backend, module) {
  pybind11::class_<NullBackend, c10d::Backend, c10::intrusive_ptr<NullBackend>>(module, "Backend")
      .def(pybind11::init<int, int>());
}
