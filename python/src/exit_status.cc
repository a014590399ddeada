// Python clears a SystemExit before it runs the handlers of atexit, and the C library's handlers run too late
// for operations that need the GIL. But the interpreter first reads the exception's `code`, and nothing else
// does so while no Python function is running. So that attribute gets a getter which takes note.
#include "exit_status.h"

#include <pybind11/pybind11.h>

#include <string_view>
#include <utility>

namespace collectives::pytorch {
namespace {

bool status_is_failure = false;

PyObject*& code_of(PyObject* exception) { return reinterpret_cast<PySystemExitObject*>(exception)->code; }

PyObject* get_code(PyObject* exception, void*) {
  PyObject* const code = code_of(exception) != nullptr ? code_of(exception) : Py_None;
  if (PyEval_GetFrame() == nullptr)
    status_is_failure = code != Py_None && (!PyLong_Check(code) || PyObject_IsTrue(code) != 0);
  return Py_NewRef(code);
}

int set_code(PyObject* exception, PyObject* code, void*) {
  Py_DecRef(std::exchange(code_of(exception), Py_XNewRef(code)));
  return 0;
}

#if PY_VERSION_HEX < 0x030C0000
_PyCFunctionFast python_exit = nullptr;

PyObject* exit_with_instance(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  python_exit(module, arguments, count);
  pybind11::error_scope raised;
  PyErr_NormalizeException(&raised.type, &raised.value, &raised.trace);
  return nullptr;
}

/// Before Python 3.12, sys.exit() makes no exception object unless something catches it. The function is
/// changed in place, because a program may have imported it by name already.
void make_exit_raise_instances() {
  PyMethodDef* method = PyModule_GetDef(pybind11::module_::import("sys").ptr())->m_methods;
  for (; method->ml_name != nullptr; ++method) {
    if (std::string_view(method->ml_name) != "exit" || method->ml_flags != METH_FASTCALL) continue;
    python_exit = reinterpret_cast<_PyCFunctionFast>(reinterpret_cast<void (*)()>(method->ml_meth));
    method->ml_meth = _PyCFunction_CAST(exit_with_instance);
  }
}
#endif

}  // namespace

void watch_exit_status() {
  auto* const type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
#if PY_VERSION_HEX < 0x030C0000
  make_exit_raise_instances();
  const auto attributes = pybind11::reinterpret_borrow<pybind11::dict>(type->tp_dict);
#else
  const auto attributes = pybind11::reinterpret_steal<pybind11::dict>(PyType_GetDict(type));
#endif
  static PyGetSetDef code = {"code", get_code, set_code, "exception code", nullptr};
  attributes["code"] = pybind11::reinterpret_steal<pybind11::object>(PyDescr_NewGetSet(type, &code));
  PyType_Modified(type);
}

bool exit_status_is_failure() { return status_is_failure; }

}  // namespace collectives::pytorch
