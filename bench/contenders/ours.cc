// This library as a contender. COLLECTIVES_CPU_BACKEND chooses the backend, and with COMPARE_SHARED=1 its
// buffers come from allocate_shared().
#include <collectives/init.h>

#include "base/config.h"
#include "contenders/loop.h"
#include "workload/invoke.h"

namespace collectives::bench {
namespace {

class Ours final : public Contender {
 public:
  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  void run(const Case& call, const Arguments& arguments) override { invoke(world_, call, arguments); }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    if (detail::environment_variable("COMPARE_SHARED") != "1") return allocate_host(bytes);
    const auto memory = std::make_shared<SharedMemory>(world_.allocate_shared(bytes));
    return {memory, static_cast<std::byte*>(memory->data())};
  }
  void barrier() override { world_.barrier(); }
  void maximum(std::span<double> values) override { world_.all_reduce(values, ReduceOp::max); }

 private:
  GroupCoordinator world_ = init({.device = Device::cpu()});
};

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives::bench;
  return contender_main(argc, argv, [] { return std::make_unique<Ours>(); });
}
