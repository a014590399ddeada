// A rank that repairs its group until there is a file called "finish", and grows it while there is one called
// "grow". In each group it leaves its pid in "place R of RANKS", as in "place 1 of 0, 3, 2".
#include <collectives/collectives.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/text.h"

namespace {

using namespace collectives;

/// Returns whether the job is finished.
bool work(GroupCoordinator& group) {
  const std::string draft = fmt::format("new.{}", ::getpid());
  std::ofstream(draft) << ::getpid();
  group.barrier();
  std::filesystem::rename(draft, fmt::format("place {} of {}", group.rank(), fmt::join(group.ranks(), ", ")));
  for (const int size = group.size(); group.size() == size;
       std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    std::array<int, 2> wishes{std::filesystem::exists("finish") ? 1 : 0,
                              std::filesystem::exists("grow") ? 1 : 0};
    group.all_reduce(wishes, ReduceOp::max, {.timeout = std::chrono::seconds(2)});
    if (wishes[0] != 0) return true;
    if (wishes[1] != 0) group = group.grow();
  }
  return false;
}

}  // namespace

int main() try {
  GroupCoordinator group = init({.device = Device::cpu()});
  while (true) {
    try {
      if (work(group)) return 0;
    } catch (const Error&) {
      group = group.repair();
    }
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
