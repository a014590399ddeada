// The allreduce of an inference engine, which makes hundreds of small ones for each token. These two ways in
// pass by torch.distributed's Python code and c10d's operators.
#pragma once

#include <pybind11/pytypes.h>

#include "backend.h"

namespace collectives::pytorch {

/// Sums a torch.Tensor over the ranks, in place, and returns it once that is done.
pybind11::object sum_in_place(TorchBackend& backend, pybind11::object tensor);

/// The same as an operator, for compiled graphs. They are cached between runs, so they hold the group's name.
void sum_in_named_group(const at::Tensor& tensor, const std::string& group);

}  // namespace collectives::pytorch
