#pragma once

#include <pybind11/pybind11.h>

namespace collectives::pytorch {

/// Adds the classes Checkpointer and SavedState, which keep lists of byte tensors. _checkpoint.py turns a
/// state_dict into such a list.
void define_checkpointer(pybind11::module_& module);

}  // namespace collectives::pytorch
