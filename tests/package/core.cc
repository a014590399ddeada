// Uses collectives::collectives alone, as a job of two ranks.
#include <collectives/collectives.h>

#include <iostream>
#include <vector>

int main() {
  auto world = collectives::init({.device = collectives::Device::cpu()});
  std::vector<float> values(1000, 1);
  world.all_reduce(values);
  auto network = world.split_group({{0, 1}}, {.cpu_backend = collectives::BackendKind::gloo});
  values.resize(1 << 20, values.back());
  network->async([&] { network->all_reduce(values); }).wait();

  try {
    world.broadcast(values, 2);
  } catch (const collectives::Error& error) {
    if (world.rank() == 0) std::cout << values.back() << ' ' << to_string(error.code()) << '\n';
  }
}
