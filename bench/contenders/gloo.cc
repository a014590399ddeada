// gloo::allreduce over TCP as a contender. The ranks meet in the folder COMPARE_STORE, and each listens on
// COMPARE_ADDRESS.
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include "base/config.h"
#include "base/errors.h"
#include "contenders/loop.h"

namespace collectives::bench {
namespace {

using Reducer = void (*)(void*, const void*, const void*, std::size_t);

std::string required(const char* variable) {
  auto value = detail::environment_variable(variable);
  if (!value) detail::throw_invalid("{} is not set", variable);
  return *value;
}

class Gloo final : public Contender {
 public:
  Gloo() {
    gloo::transport::tcp::attr address;
    address.hostname = required("COMPARE_ADDRESS");
    auto device = gloo::transport::tcp::CreateDevice(address);
    auto context = std::make_shared<gloo::rendezvous::Context>(std::stoi(required("RANK")),
                                                               std::stoi(required("WORLD_SIZE")));
    auto store = std::make_shared<gloo::rendezvous::FileStore>(required("COMPARE_STORE"));
#ifdef GLOO_SHARED_STORE
    context->connectFullMesh(store, device);
#else
    context->connectFullMesh(*store, device);
#endif
    context_ = std::move(context);
  }

  int rank() const override { return context_->rank; }
  int size() const override { return context_->size; }
  void barrier() override {
    gloo::BarrierOptions options(context_);
    gloo::barrier(options);
  }
  void maximum(std::span<double> values) override {
    all_reduce(values.data(), values.data(), values.size(), gloo::max<double>);
  }

  /// Sums float32. The loop's check refuses any other case that gets here.
  void run(const Case& call, const Arguments& arguments) override {
    all_reduce(static_cast<float*>(arguments.in.data()), static_cast<float*>(arguments.out.data()),
               call.count, gloo::sum<float>);
  }

 private:
  template <class T>
  void all_reduce(T* in, T* out, std::size_t count, Reducer reducer) {
    gloo::AllreduceOptions options(context_);
    if (in != out) options.setInput(in, count);
    options.setOutput(out, count);
    options.setReduceFunction(reducer);
    gloo::allreduce(options);
  }

  std::shared_ptr<gloo::Context> context_;
};

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives::bench;
  return contender_main(argc, argv, [] { return std::make_unique<Gloo>(); });
}
