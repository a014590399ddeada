#pragma once

#include <collectives/layer.h>

#include <vector>

namespace collectives::detail {

/// A few elements of each of a layer's outputs, to tell whether a second call gave the same. For outputs on a
/// GPU it waits for `stream`, and needs their device current.
class OutputSample {
 public:
  /// On a CPU it allocates only for more elements than ever before.
  void take(const pipeline::Tensors& outputs, Stream stream);
  /// Whether the two differ by no more than summing in another order explains.
  bool matches(const pipeline::Tensors& outputs, Stream stream) const;

 private:
  std::vector<std::size_t> counts_;  // of each tensor
  std::vector<double> values_;
};

}  // namespace collectives::detail
