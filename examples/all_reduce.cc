// Averages a gradient over all ranks. Run it with: collectives run -n 4 -- build/bin/example_all_reduce
#include <collectives/collectives.h>

#include <iostream>
#include <vector>

int main() {
  try {
    collectives::GroupCoordinator world = collectives::init();

    std::vector<float> gradient(1000, static_cast<float>(world.rank()));
    world.all_reduce(gradient, collectives::ReduceOp::avg);

    if (world.is_first_rank()) {
      std::cout << "the mean over " << world.size() << " ranks is " << gradient[0] << ", by "
                << world.cpu_group().backend_name() << '\n';
    }
  } catch (const collectives::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
