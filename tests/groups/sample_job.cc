// One rank of a small job, for the tests that use real launchers. It prints one line that starts with
// "rank", and its argument says how it goes on from there.
#include <collectives/collectives.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <thread>

namespace {

int run(const std::string& mode) {
  collectives::GroupCoordinator world = collectives::init({.device = collectives::Device::cpu()});
  std::vector sum{world.rank() + 1};
  world.all_reduce(sum);
  const char* const restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  if (mode == "crash" || (mode == "crash-once" && restarts != nullptr && *restarts == '0')) std::_Exit(3);

  const std::string pid = mode == "spin" ? " pid " + std::to_string(::getpid()) : "";
  std::cout << "rank " + std::to_string(world.rank()) + " local " + std::to_string(world.local_rank()) +
                   " sum " + std::to_string(sum[0]) + " on " + std::string(world.cpu_group().backend_name()) +
                   pid + "\n"
            << std::flush;
  if (mode == "spin") {
    for (;;) world.barrier();
  }
  if (mode != "outlive-rank-0") return 0;
  auto rest = world.split_group({{1, 2}});
  if (!rest) return 0;
  while (!std::filesystem::exists("rank-0-is-gone"))
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  rest->all_reduce(sum);
  rest->split_group({{1, 0}}, {.cpu_backend = collectives::BackendKind::tcp})->all_reduce(sum);
  world.new_group({1, 2}, "late").all_reduce(sum);
  return sum[0] == 6 * 8 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc > 1 ? argv[1] : "");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
