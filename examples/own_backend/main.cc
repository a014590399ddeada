// An allreduce over a backend of one's own. Run it with: collectives run -n 4 -- ./own_backend
#include <collectives/collectives.h>

#include <iostream>
#include <vector>

#include "unix_channels.h"

int main() {
  try {
    collectives::GroupOptions options;
    options.channels = std::make_shared<own_backend::UnixChannels>();
    collectives::GroupCoordinator world = collectives::init(options);

    std::vector<float> values(100'000, static_cast<float>(world.rank()));
    world.all_reduce(values);

    if (world.is_first_rank()) {
      std::cout << "the sum over " << world.size() << " ranks is " << values.back() << ", by "
                << world.cpu_group().backend_name() << '\n';
    }
  } catch (const collectives::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
