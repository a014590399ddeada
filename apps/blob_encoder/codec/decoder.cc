// With Y = X^L, let Z(Y) be zero at the absent frames. Then f x Z is known at every frame and has a degree
// below C x L, so an inverse transform gives it. Z divides it at roots of unity where Z is never zero: those
// of block 1.
#include "codec/decoder.h"

#include <algorithm>

#include "bn254/batch.h"
#include "codec/payload.h"

namespace blob {
namespace {

/// w(0) to w(count - 1), which are the remainders of Y.
std::vector<Fr> frame_roots(std::size_t count, TransformDevice& device) {
  std::vector<Fr> roots(std::max<std::size_t>(count, 2));
  roots[1] = Fr::one();
  device.transform(roots, {.long_size = roots.size()});
  return roots;
}

/// A multiple of Z, as 2C coefficients. A tree multiplies its factors in pairs. Each node has twice the room
/// that its degree can take, so it does not matter modulo which block's polynomial it is multiplied.
std::vector<Fr> vanishing_polynomial(const std::vector<bool>& is_present, TransformDevice& device) {
  const std::vector<Fr> roots = frame_roots(is_present.size(), device);
  std::vector<Fr> nodes(2 * is_present.size());
  for (std::size_t frame = 0; frame < is_present.size(); ++frame) {
    nodes[2 * frame] = is_present[frame] ? Fr::one() : -roots[frame];
    if (!is_present[frame]) nodes[2 * frame + 1] = Fr::one();
  }
  for (std::size_t size = 2; size < nodes.size(); size *= 2) {
    std::vector<Fr> siblings(nodes.size());
    for (std::size_t at = 0; at < nodes.size(); at += 2 * size)
      std::swap_ranges(&siblings[at], &siblings[at + size], &nodes[at + size]);
    device.transform(nodes, {.long_size = 2 * size});
    device.transform(siblings, {.long_size = 2 * size});
    multiply_all(std::span(nodes), siblings.data());
    device.transform(nodes, {.long_size = 2 * size, .is_inverse = true});
  }
  return nodes;
}

}  // namespace

std::vector<Fr> interpolate(std::vector<Fr> symbols, const std::vector<bool>& is_present,
                            TransformDevice& device, Progress& progress) {
  const std::size_t frames = is_present.size();
  const std::size_t length = symbols.size() / frames;
  progress.begin("Decoding");
  progress.expect(4);
  std::vector<Fr> z = vanishing_polynomial(is_present, device);
  progress.advance(1);
  device.transform(z, {.long_size = 2 * frames});
  const std::span in_block_1 = std::span(z).last(frames);
  invert_all(in_block_1);
  divide_all(in_block_1, frames * frames);

  const auto multiply_and_join = [&](std::size_t block) {
    for (std::size_t at = 0; at < symbols.size(); ++at)
      symbols[at] = symbols[at] * z[block * frames + at / length];
    device.transform(symbols, {symbols.size(), length, block, true});
    progress.advance(1);
  };
  multiply_and_join(0);
  device.transform(symbols, {symbols.size(), length, 1});
  progress.advance(1);
  multiply_and_join(1);
  symbols.resize(static_cast<std::size_t>(std::ranges::count(is_present, true)) * length);
  return symbols;
}

}  // namespace blob
