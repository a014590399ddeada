// Usage: expand_blocks FORMAT INPUTS <BLOCKS
// Writes the weights of those rows twice as float32: from dequantize(), and from a product with the identity.
#include <collectives/compute.h>

#include <iostream>
#include <iterator>

#include "compute/operands.h"

int main(int argc, char** argv) {
  using namespace collectives::compute;
  if (argc != 3) return 2;
  const std::vector<std::uint8_t> blocks(std::istreambuf_iterator<char>(std::cin), {});
  const std::size_t inputs = std::stoul(argv[2]);
  for (const Quantization format : test::quantizations) {
    if (to_string(format) != argv[1]) continue;
    const std::size_t count = blocks.size() / block_size(format).bytes * block_size(format).weights;
    std::vector<float> results(2 * count);
    dequantize(format, blocks, std::span(results).first(count));

    ComputeDevice device("cpu");
    const Weights weights = device.make_weights(count / inputs, inputs, format);
    device.write_rows(weights, 0, blocks);
    std::vector<float> identity(inputs * inputs);
    for (std::size_t at = 0; at < inputs; ++at) identity[at * inputs + at] = 1;
    device.multiply(Matrix(identity, inputs, inputs), weights,
                    Matrix(std::span(results).last(count), inputs, count / inputs));
    std::cout.write(reinterpret_cast<const char*>(results.data()),
                    std::ssize(std::as_bytes(std::span(results))));
    return 0;
  }
  return 2;
}
