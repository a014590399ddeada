// PyTorch's collectives in terms of the library's. Each function checks its arguments, and returns the
// call without making it.
#pragma once

#include <collectives/communicator.h>

#include <functional>

#include "tensors.h"

namespace collectives::pytorch {

/// A call keeps alive its tensors.
using Call = std::function<void(Communicator&, const CallOptions&)>;

/// Fails one of the library's groups.
using Abort = std::function<void(Communicator&)>;

/// Fails a group with `cause`, so that the ranks which wait for this one do not blame it. Without a cause, it
/// aborts for `reason`.
inline Abort passing_on(const std::optional<Error>& cause, const std::string& reason) {
  return [=](Communicator& group) { cause ? group.fail(*cause) : group.abort(reason); };
}

struct Place {
  int rank;
  int size;
};

namespace operations {

/// The one tensor of a list that must have just one.
const at::Tensor& only(const Tensors& tensors);

Call broadcast(Place place, const Tensors& tensors, std::int64_t root, std::int64_t root_tensor);
/// Several tensors are first reduced among themselves, and all get the result.
Call all_reduce(const Tensors& tensors, const c10d::ReduceOp& op);
Call all_reduce_each(const Tensors& tensors, const c10d::ReduceOp& op);
Call reduce(Place place, const Tensors& tensors, std::int64_t root, const c10d::ReduceOp& op);
/// Each list of outputs gets all inputs of rank 0, then all of rank 1, and so on.
Call all_gather(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs);
/// outputs[r] gets rank r's inputs.
Call all_gather_by_rank(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs);
Call all_gather_each(Place place, const Tensors& outputs, const Tensors& inputs);
Call gather(Place place, const std::vector<Tensors>& outputs, const Tensors& inputs, std::int64_t root);
/// Only the root's `output` is used.
Call gather_single(Place place, const at::Tensor& output, const at::Tensor& input, std::int64_t root);
Call scatter(Place place, const Tensors& outputs, const std::vector<Tensors>& inputs, std::int64_t root);
Call reduce_scatter(Place place, const Tensors& outputs, const std::vector<Tensors>& inputs,
                    const c10d::ReduceOp& op);
Call reduce_scatter_each(Place place, const Tensors& outputs, const Tensors& inputs,
                         const c10d::ReduceOp& op);
Call all_to_all(Place place, const Tensors& outputs, const Tensors& inputs);
/// The splits count rows. Without any, all ranks get equally many.
Call all_to_all_rows(Place place, const at::Tensor& output, const at::Tensor& input,
                     at::IntArrayRef output_splits, at::IntArrayRef input_splits);
Call barrier();
/// Takes a call's number and does nothing else. A rank whose call was refused here makes this one, so that
/// its next call cannot pair with the others' earlier one.
Call refused();

}  // namespace operations
}  // namespace collectives::pytorch
