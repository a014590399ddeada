#pragma once

#include <collectives/layer.h>

#include <vector>

namespace collectives::detail {

/// A few elements of each of a layer's outputs on the CPU, to tell whether a second call gave the same.
class OutputSample {
 public:
  /// It allocates only for more elements than ever before.
  void take(const pipeline::Tensors& outputs);
  /// Whether the two differ by no more than summing in another order explains.
  bool matches(const pipeline::Tensors& outputs) const;

 private:
  std::vector<std::size_t> counts_;  // of each tensor
  std::vector<double> values_;
};

}  // namespace collectives::detail
