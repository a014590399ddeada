// Tensors whose values are not what their memory holds: negated, conjugated and all-zero ones. They must
// reach the backend as they are, since a result that is written to a resolved copy is lost.
#pragma once

#include <ATen/core/Tensor.h>

namespace collectives::pytorch {

/// Keeps PyTorch's dispatcher from replacing such tensors with copies in calls to this backend.
void pass_lazy_tensors_through();

/// view_as_real() for a conjugated tensor. The result shows the memory, so its imaginary parts have the wrong
/// sign for anyone but this backend.
at::Tensor real_view_of_conjugate(const at::Tensor& conjugate);
/// The tensor that `tensor` was made from by that function, or null.
const at::Tensor* conjugate_behind(const at::Tensor& tensor);

}  // namespace collectives::pytorch
