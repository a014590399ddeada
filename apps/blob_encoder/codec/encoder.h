#pragma once

#include <string>
#include <vector>

#include "codec/setup.h"

namespace blob {

/// Both are powers of two.
struct FrameShape {
  std::size_t count = 1;
  std::size_t length = 1;

  /// The proof, and then the symbols.
  std::size_t frame_bytes() const { return 32 * (1 + length); }
};

/// As compressed points. The last two are empty without G2 points.
struct Commitments {
  bool operator==(const Commitments&) const = default;

  std::string commitment;
  std::string length_commitment;
  std::string length_proof;
};

struct EncodedBlob {
  Commitments commitments;
  /// End to end.
  std::string frames;
};

/// Every rank gets the whole result. The frames must have room for the polynomial, and `setup` must be for
/// its size and their length. `name` tells this blob's steps from those of others.
EncodedBlob encode_blob(const std::vector<Fr>& polynomial, FrameShape shape, const Setup& setup,
                        const Devices& devices, SharedWork& work, const std::string& name);

}  // namespace blob
