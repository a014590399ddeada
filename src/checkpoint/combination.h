// Encoding and rebuilding are one operation: each output is a sum of multiples of the inputs, byte by byte
// in GF(256).
#pragma once

#include <collectives/buffer.h>

#include <cstdint>
#include <span>
#include <vector>

namespace collectives::detail {

class Combination {
 public:
  /// In the code with `data_shards`, what gives the shards at the positions `wanted` from those at `known`,
  /// of which there are `data_shards`.
  Combination(int data_shards, std::span<const int> known, std::span<const int> wanted);
  /// What gives the parity shards from the data shards.
  static Combination for_parity(int data_shards, int parity_shards);

  std::size_t inputs() const noexcept { return inputs_; }
  std::size_t outputs() const noexcept { return outputs_; }
  /// What the byte `value` of that input adds to that output.
  std::uint8_t term(std::size_t output, std::size_t input, std::uint8_t value) const noexcept;

  /// On the CPU, for any number of stripes. Nothing is checked.
  void apply(std::span<const ConstBuffer> in, std::span<const Buffer> out) const;

 private:
  std::size_t inputs_;
  std::size_t outputs_;
  std::vector<std::uint8_t> factors_;
  std::vector<std::uint8_t> tables_;  // the factors as ISA-L wants them
};

}  // namespace collectives::detail
