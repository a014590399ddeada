// One step of a Transform, for a CPU or a GPU.
#pragma once

#include <cstddef>

#include "bn254/curve.h"

namespace blob {

/// Where blocks of 2 x `half` values, from `first_block` on, split or join.
struct Level {
  std::size_t half;
  std::size_t first_block;
  bool is_inverse;
};

/// twiddles[b] is w(2b). Its inverse is the negative of the one that mirrors it between two powers of two.
BLOB_INLINE std::size_t mirror_of(std::size_t block) {
  std::size_t below = block / 2;
  for (unsigned shift = 1; shift < 32; shift *= 2) below |= below >> shift;
  return block ^ below;
}

/// Two values, which take one product with a twiddle.
template <class T>
class Butterfly {
 public:
  /// `pair` is below half the number of values, and `local_block` is pair / level.half.
  BLOB_INLINE Butterfly(T* values, const Level& level, std::size_t pair, std::size_t local_block)
      : low_(values[pair + local_block * level.half]),
        high_((&low_)[level.half]),
        block_(level.first_block + local_block),
        is_inverse_(level.is_inverse) {}

  BLOB_INLINE T operand() const { return !is_inverse_ ? high_ : block_ == 0 ? low_ - high_ : high_ - low_; }
  BLOB_INLINE std::size_t twiddle() const { return is_inverse_ ? mirror_of(block_) : block_; }
  BLOB_INLINE void finish(const T& product) const {
    if (is_inverse_) {
      low_ = low_ + high_;
      high_ = product;
    } else {
      high_ = low_ - product;
      low_ = low_ + product;
    }
  }

  BLOB_INLINE void run(const Fr* twiddles) const {
    finish(block_ == 0 ? operand() : operand() * twiddles[twiddle()]);
  }

 private:
  T& low_;
  T& high_;
  std::size_t block_;
  bool is_inverse_;
};

}  // namespace blob
