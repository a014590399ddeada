// Runs a test's body on the CPU stages of a pipeline.
#pragma once

#include <collectives/testing.h>

#include "pipeline/stamp.h"

namespace collectives::pipeline::test {

inline void on_stages(int stages, const std::function<void(GroupCoordinator&)>& body,
                      const std::map<std::string, std::string>& variables = {},
                      std::vector<int> may_die = {}) {
  const auto as_rank = [&] {
    GroupCoordinator world = init({.device = Device::cpu()});
    body(world);
  };
  testing::run_ranks(stages, as_rank,
                     {.environment = [&](int) { return variables; }, .may_die = std::move(may_die)});
}

}  // namespace collectives::pipeline::test
