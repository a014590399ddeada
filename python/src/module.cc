// The extension module, collectives._c10d. python/collectives/_c10d.pyi gives its types.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/library.h>

#include <numeric>

#include "backend.h"
#include "direct_sum.h"
#include "interpreter.h"
#include "lazy_tensors.h"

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

std::optional<Origin> origin_of(const c10d::Work& work) {
  const auto* ours = dynamic_cast<const TorchWork*>(&work);
  return ours != nullptr ? ours->origin : std::nullopt;
}

std::shared_ptr<ErrorReport> error_report_of(c10d::Work& work) {
  auto* ours = dynamic_cast<TorchWork*>(&work);
  return ours != nullptr ? ours->error_report() : nullptr;
}

/// The result is a callback for the future, which says that `run` need wait no longer.
pybind11::cpp_function add_callback(const Origin& origin, std::function<void()> run) {
  return {[note_ready = Engine::add_callback(origin, std::move(run))](pybind11::handle) { note_ready(); }};
}

/// PyTorch's own conversion of tensors is in libtorch_python, which the module does not link to. As an
/// operator, the function is converted by PyTorch.
void define_operators() {
  static auto* const library =
      new torch::Library(torch::Library::DEF, "collectives", std::nullopt, __FILE__, __LINE__);
  library->def("real_view_of_conjugate(Tensor(a) conjugate) -> Tensor(a)", real_view_of_conjugate);
  library->def("sum_(Tensor(a!) tensor, str group) -> ()", torch::dispatch(at::kCPU, sum_in_named_group));
}

void define(pybind11::module_& module) {
  pybind11::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "Backend")
      .def("subgroup", subgroup)
      .def("sum_in_place", sum_in_place)
      .def_property_readonly("options", &TorchBackend::getBackendOptions)
      .def_property_readonly("transport", [](const TorchBackend& self) { return self.engine().transport(); });
  pybind11::class_<Origin>(module, "Origin")
      .def_readonly("group", &Origin::group)
      .def_readonly("number", &Origin::number)
      .def("add_callback", add_callback);
  pybind11::class_<ErrorReport, std::shared_ptr<ErrorReport>>(module, "ErrorReport")
      .def_readwrite("raised", &ErrorReport::raised);
  module.def("error_report_of", error_report_of);
  module.def("join", join);
  module.def("origin_of", origin_of);
  module.def("prepare_for_exit", prepare_for_exit);
  define_operators();
  pass_lazy_tensors_through();
}

}  // namespace
}  // namespace collectives::pytorch

PYBIND11_MODULE(_c10d, module) { collectives::pytorch::define(module); }
