// The extension module, collectives._c10d. python/collectives/_c10d.pyi gives its types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <numeric>

#include "backend.h"
#include "interpreter.h"

// As PyTorch declares it, in a header that takes much longer to compile.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace collectives::pytorch {
namespace {

std::chrono::milliseconds from_seconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

c10::intrusive_ptr<TorchBackend> join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                      const std::vector<int>& global_ranks, const std::string& name,
                                      double seconds) {
  const std::chrono::milliseconds timeout = from_seconds(seconds);
  const auto world = World::join(store, rank, size, global_ranks, name, library_timeout(timeout));
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return c10::make_intrusive<TorchBackend>(world->form(everyone, name, library_timeout(timeout)), timeout);
}

c10::intrusive_ptr<TorchBackend> subgroup(const TorchBackend& parent, const std::vector<int>& ranks,
                                          const std::string& name, double seconds) {
  const std::chrono::milliseconds timeout = from_seconds(seconds);
  const auto world = parent.engine().world();
  return c10::make_intrusive<TorchBackend>(world->form(ranks, name, library_timeout(timeout)), timeout);
}

void define(pybind11::module_& module) {
  pybind11::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "Backend")
      .def("subgroup", subgroup)
      .def_property_readonly("options", &TorchBackend::getBackendOptions)
      .def_property_readonly("transport", [](const TorchBackend& self) { return self.engine().transport(); });
  module.def("join", join);
  module.def("prepare_for_exit", prepare_for_exit);
}

}  // namespace
}  // namespace collectives::pytorch

PYBIND11_MODULE(_c10d, module) { collectives::pytorch::define(module); }
