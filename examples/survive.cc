// The tutorial's job, which goes on when a rank is lost. The argument names a rank that kills itself.
//
//   collectives run -n 4 --keep-going -- build/bin/example_survive 2
#include <collectives/collectives.h>

#include <array>
#include <csignal>
#include <iostream>
#include <string>

using collectives::ErrorCode;

struct State {
  int step = 0;
  float weight = 0;
};

int main(int argc, char** argv) try {
  collectives::GroupCoordinator group = collectives::init();
  const bool is_victim = argc > 1 && argv[1] == std::to_string(group.rank());
  State state;

  while (true) {
    try {
      State first = state;
      group.broadcast(collectives::Buffer(&first, sizeof first, collectives::DataType::uint8), 0);
      state = first;

      while (state.step < 100) {
        if (is_victim && state.step == 50) (void)std::raise(SIGKILL);
        std::array gradient{state.weight - 3};
        group.all_reduce(gradient, collectives::ReduceOp::avg);
        state.weight -= 0.25F * gradient[0];
        ++state.step;
      }
      break;
    } catch (const collectives::Error& error) {
      if (error.code() != ErrorCode::peer_lost && error.code() != ErrorCode::timeout) throw;
      group = group.shrink();
      if (group.is_first_rank()) std::cerr << error.what() << '\n';
    }
  }

  if (group.is_first_rank()) std::cout << group.size() << " ranks learnt the weight " << state.weight << '\n';
} catch (const collectives::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
