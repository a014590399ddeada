// The two kinds of heavy work, each on a CPU or a GPU. Any threads may use a device at once.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "bn254/curve.h"
#include "devices/progress.h"

namespace blob {

/// A transform walks a tree of remainders. Block b of s coefficients is a polynomial modulo X^s - w(b), where
/// w(b) is a root of unity whose exponent is b with its bits reversed, whatever the tree's size. It splits
/// into blocks 2b and 2b + 1, of half the size. So from one block 0 down to blocks of 1, this is the discrete
/// Fourier transform in bit-reversed order, and any subtree can be computed on its own.
struct Transform {
  /// The sizes of the blocks at the two ends, which are powers of two.
  std::size_t long_size = 1;
  std::size_t short_size = 1;
  /// The values are adjacent long blocks, from this one on.
  std::size_t first_block = 0;
  /// Joins short blocks into long ones, and leaves them multiplied by long_size / short_size.
  bool is_inverse = false;
};

class TransformDevice {
 public:
  virtual ~TransformDevice() = default;

  virtual void transform(std::span<Fr> symbols, const Transform& transform) = 0;
};

class ProofDevice {
 public:
  virtual ~ProofDevice() = default;

  virtual void transform(std::span<G1> points, const Transform& transform) = 0;
  /// Multi-scalar multiplications: the sum of points[i] x scalars[i] over each run of `terms`.
  virtual std::vector<G1> msm(std::span<const G1Affine> points, std::span<const Fr> scalars,
                              std::size_t terms) = 0;
  virtual std::vector<G2> msm(std::span<const G2Affine> points, std::span<const Fr> scalars,
                              std::size_t terms) = 0;
};

struct Devices {
  std::shared_ptr<TransformDevice> transforms;
  std::shared_ptr<ProofDevice> proofs;
};

class Workers;

/// The arguments must outlive the devices. Only work on points counts as progress, a unit for each product.
Devices open_cpu(Workers& workers, Progress& progress);
/// Throws `unavailable`, saying why, if that GPU cannot be used.
Devices open_gpu(int index, Progress& progress);

}  // namespace blob
