// The extension module, collectives._c10d. python/collectives/_c10d.pyi gives its types.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/library.h>

#include "backend.h"
#include "checkpointer.h"
#include "direct_sum.h"
#include "flight_recorder.h"
#include "interpreter.h"
#include "job_store.h"
#include "lazy_tensors.h"

// As PyTorch declares it, in a header that takes much longer to compile.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace collectives::pytorch {
namespace {

std::chrono::milliseconds from_seconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

/// `global_ranks` are empty for the default group.
c10::intrusive_ptr<TorchBackend> form_whole(World& world, const std::vector<int>& global_ranks,
                                            const std::string& name, std::chrono::milliseconds timeout) {
  const std::vector<int>& everyone = world.root().ranks();
  const bool is_default = global_ranks.empty();
  const auto names =
      is_default ? GlobalRanks::of_default_group(everyone) : GlobalRanks::of_subgroup(global_ranks);
  return c10::make_intrusive<TorchBackend>(
      world.form(everyone, name, library_timeout(timeout), names), timeout,
      is_default ? TorchBackend::Role::default_group : TorchBackend::Role::subgroup);
}

c10::intrusive_ptr<TorchBackend> join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                      const std::vector<int>& global_ranks, const std::string& name,
                                      double seconds) {
  if (auto formed = global_ranks.empty() ? JobStore::take_backend_from(store) : nullptr) return formed;
  const std::chrono::milliseconds timeout = from_seconds(seconds);
  const auto world =
      World::join(store, rank, size, GlobalRanks::of_subgroup(global_ranks), name, library_timeout(timeout));
  return form_whole(*world, global_ranks, name, timeout);
}

c10::intrusive_ptr<JobStore> form_default_group(World& world, double seconds) {
  return c10::make_intrusive<JobStore>(GroupStore(world.root()),
                                       form_whole(world, {}, "world", from_seconds(seconds)));
}

c10::intrusive_ptr<TorchBackend> reconfigurable(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                int size, double seconds) {
  return c10::make_intrusive<TorchBackend>(store, rank, size, from_seconds(seconds));
}

c10::intrusive_ptr<TorchBackend> subgroup(const TorchBackend& parent, const std::vector<int>& ranks,
                                          const std::string& name, double seconds) {
  return parent.subgroup(ranks, name, from_seconds(seconds));
}

/// `subscribe` gets a callback for a future.
void await(const ErrorReport& report, const pybind11::function& subscribe) {
  report.await([&](std::function<void()> done) {
    subscribe(pybind11::cpp_function([done = std::move(done)](pybind11::handle) { done(); }));
  });
}

void define_world(pybind11::module_& module) {
  pybind11::class_<World, std::shared_ptr<World>>(module, "World")
      .def(pybind11::init(
          [](double seconds) { return World::join_launched(library_timeout(from_seconds(seconds))); }))
      .def_property_readonly("rank", [](const World& self) { return self.root().rank(); })
      .def_property_readonly("size", [](const World& self) { return self.root().size(); })
      .def_property_readonly("is_newcomer", &World::is_newcomer)
      .def_property_readonly("is_replacement",
                             [](const World& self) {
                               return !self.root().shrink_report().lost_ranks.empty() && self.is_newcomer();
                             })
      .def("form_default_group", form_default_group)
      .def("shrink", &World::shrink)
      .def("repair", &World::repair)
      .def("grow", &World::grow);
  const pybind11::class_<JobStore, c10d::Store, c10::intrusive_ptr<JobStore>> store(module, "JobStore");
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
  define_world(module);
  pybind11::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "Backend")
      .def("subgroup", subgroup)
      .def("sum_in_place", sum_in_place)
      .def_property_readonly("world",
                             [](const TorchBackend& self) { return self.engine().world()->latest(); })
      .def_property_readonly("sequence", &TorchBackend::getSequenceNumberForGroup)
      .def_property_readonly("options", &TorchBackend::getBackendOptions)
      .def_property_readonly("transport", [](const TorchBackend& self) { return self.engine().transport(); });
  pybind11::class_<Origin>(module, "Origin")
      .def_readonly("group", &Origin::group)
      .def_readonly("number", &Origin::number)
      .def("add_callback", add_callback);
  pybind11::class_<ErrorReport, std::shared_ptr<ErrorReport>>(module, "ErrorReport")
      .def("wait", await)
      .def_readwrite("raised", &ErrorReport::raised);
  module.def("error_report_of", error_report_of);
  module.def("join", join);
  module.def("leave_recording_to_pytorch", flight_recorder::leave_to_pytorch);
  module.def("origin_of", origin_of);
  module.def("prepare_for_exit", prepare_for_exit);
  module.def("reconfigurable", reconfigurable);
  module.def("recorded_calls", flight_recorder::dump);
  module.def("start_recording", flight_recorder::start);
  define_checkpointer(module);
  define_operators();
  pass_lazy_tensors_through();
}

}  // namespace
}  // namespace collectives::pytorch

PYBIND11_MODULE(_c10d, module) { collectives::pytorch::define(module); }
