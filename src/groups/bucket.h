#pragma once

#include <collectives/gradient_buckets.h>

#include <span>

#include "cuda/runtime.h"

namespace collectives::detail {

/// Gradients of one type and place that are reduced in one call.
class Bucket {
 public:
  /// Cuts a model's gradients into buckets, from the last to the first. The cuts depend only on what all
  /// ranks have in common.
  static std::vector<std::span<const Buffer>> cut(std::span<const Buffer> gradients,
                                                  std::size_t bucket_bytes);

  /// `stream` is the library's own, if the gradients are on a GPU. It and they outlive the bucket.
  Bucket(std::span<const Buffer> gradients, Stream stream);

  std::span<const Buffer> gradients() const noexcept { return gradients_; }
  void reduce(Communicator& group, const BucketOptions& options) const;

 private:
  void copy(void* to, const void* from, std::size_t bytes) const;

  std::span<const Buffer> gradients_;
  Stream stream_;
  /// Null if the gradients lie end to end already.
  std::shared_ptr<void> packed_;
  Buffer whole_;
};

}  // namespace collectives::detail
