#pragma once

#include <collectives/group.h>

#include <cstddef>
#include <memory>
#include <vector>

namespace collectives {

struct BucketOptions {
  ReduceOp op = ReduceOp::sum;
  /// Smaller gradients are reduced together, in buckets of up to this size.
  std::size_t bucket_bytes = std::size_t{4} << 20;
  /// As in CallOptions.
  bool quantize = false;
};

/// Reduces a model's gradients in place while its backward pass goes on. The buckets go in one order on all
/// ranks, the last gradients' first, whatever the order in which they become ready. They have a subgroup of
/// their own, so the group's other calls can come in between.
class GradientBuckets {
 public:
  /// A collective. All ranks pass the same options, and gradients of the same types and counts, best in the
  /// order of the forward pass. If they differ, all get contract_violation and `group` stays usable. The
  /// gradients do not overlap, and outlive this object.
  GradientBuckets(GroupCoordinator group, std::vector<Buffer> gradients, const BucketOptions& options = {});
  GradientBuckets(GradientBuckets&& other) noexcept;
  GradientBuckets& operator=(GradientBuckets&& other) noexcept;
  /// Gives up a step that is unfinished, which fails the other ranks' wait().
  ~GradientBuckets();

  /// Hands one of the gradients to the library until wait() returns. A CUDA buffer is ready once `stream` has
  /// got this far. Any thread may call it, and it never waits. It throws only invalid_argument.
  void mark_ready(ConstBuffer gradient, Stream stream = {});
  /// Ends the step. Gradients that nothing has marked count as ready now, on `stream`. It returns once all
  /// are reduced, on the GPU too, or throws the first error.
  void wait(Stream stream = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace collectives
