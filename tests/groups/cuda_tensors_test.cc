// Dictionaries with CUDA tensors.
#include "gpu/fixture.h"

namespace collectives::test {
namespace {

ON_BOTH_RIGS(CudaTensors);

TEST_P(CudaTensors, ArriveOnTheReceiversDeviceAlsoAfterItsAllocatorFailed) {
  for (const char* backend : {"nccl", "shm"}) {
    run({.backend = backend}, [](GpuRank& self) {
      const Floats hidden(6, 7);
      std::vector positions{1, 2};
      TensorDict sent;
      sent.set("hidden", {hidden, {2, 3}});
      sent.set("empty", {hidden.first(0), {0}});
      sent.set("positions", {positions, {2}});
      const auto expect_arrived = [&](const TensorDict& got) {
        const Buffer data = got.at("hidden").data;
        EXPECT_EQ(data.device(), self.world.device());
        EXPECT_TRUE(got.at("positions").data.device().is_cpu());
        std::vector<float> values(6);
        cuda().copy(values.data(), data.data(), data.size_bytes(), self.on.stream);
        self.world.synchronize(self.on.stream);
        EXPECT_EQ(values, std::vector(6, 7.0F));
      };

      expect_arrived(self.world.broadcast_tensors(sent, 0, {}, self.on));
      if (self.rank == 0) {
        for (int left = 2; left > 0; --left) self.world.send_tensors(sent, 1, self.on);
        self.world.synchronize(self.on.stream);
      } else {
        const auto throwing = [](const TensorSpec&) -> std::shared_ptr<void> { throw std::bad_alloc(); };
        EXPECT_THROW(self.world.recv_tensors(0, throwing, self.on), std::bad_alloc);
        expect_arrived(self.world.recv_tensors(0, {}, self.on));
      }
      self.world.barrier();
    });
  }
}

}  // namespace
}  // namespace collectives::test
