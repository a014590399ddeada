// GradientBuckets.
#include <algorithm>
#include <numeric>

#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

/// Whole numbers, so that any order of additions gives the same.
Bytes gradient_of(DataType type, std::size_t count, std::size_t index, int step, std::span<const int> ranks) {
  std::vector<double> values(count);
  for (const int rank : ranks) {
    for (std::size_t at = 0; at < count; ++at)
      values[at] += static_cast<double>((at + index * 3 + step + rank * at) % 11);
  }
  return to_elements(type, values);
}

TEST_P(Conformance, GradientsAreReducedWhateverTheOrderOfReadiness) {
  on_every_rank([](Rank& self) {
    Dice shared(self.size);
    Dice own(100 + self.rank);
    // A coordinator's ranks must keep their buffers in one kind of memory.
    if (self.layout.group != Layout::Group::coordinator) self.memory = make_cpu_memory(self.world);
    // Some ranks' gradients lie end to end, and others' apart.
    const Array block(self, DataType::float32, Bytes(4 * 3000));
    std::vector<Array> arrays;
    std::vector<Buffer> gradients;
    gradients.reserve(23);
    for (std::size_t index = 0; index < 3; ++index)
      gradients.push_back(block.part(index * (self.rank % 2 == 0 ? 500 : 1000), 500));
    for (int index = 0; index < 20; ++index) {
      const DataType type = shared.below(4) == 0 ? DataType::bfloat16 : DataType::float32;
      gradients.push_back(
          arrays.emplace_back(self, type, Bytes(size_of(type) * shared.pick(std::array{0, 1, 33, 700, 9000})))
              .buffer());
    }
    GradientBuckets buckets(self.world, gradients, {.bucket_bytes = 8000});

    std::vector<int> everyone(self.size);
    std::iota(everyone.begin(), everyone.end(), 0);
    std::vector<std::size_t> order(gradients.size());
    std::iota(order.begin(), order.end(), 0);
    for (int step = 0; step < 3; ++step) {
      std::ranges::shuffle(order, std::mt19937_64(own.seed()));
      for (std::size_t done = 0; const std::size_t index : order) {
        const Buffer& gradient = gradients[index];
        if (gradient.count() != 0)
          self.memory->upload(static_cast<std::byte*>(gradient.data()),
                              gradient_of(gradient.type(), gradient.count(), index, step, {&self.rank, 1}));
        if (step != 1 || own.flip()) buckets.mark_ready(gradient, self.options.stream);
        if (++done == 10) self.world.barrier();
      }
      buckets.wait(self.options.stream);
      for (std::size_t index = 0; index < gradients.size(); ++index) {
        const Buffer& gradient = gradients[index];
        if (gradient.count() == 0) continue;
        EXPECT_EQ(
            difference(gradient.type(),
                       self.memory->download(static_cast<std::byte*>(gradient.data()), gradient.size_bytes()),
                       gradient_of(gradient.type(), gradient.count(), index, step, everyone)),
            "")
            << "gradient " << index << " in step " << step;
      }
    }
    for (const Array& array : arrays) array.read();  // checks the guards
  });
}

}  // namespace
}  // namespace collectives::test
