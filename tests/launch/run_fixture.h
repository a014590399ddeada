#pragma once

#include <gtest/gtest.h>

#include <list>
#include <string>
#include <vector>

#include "launch/process.h"

namespace collectives::detail {

using Words = std::vector<std::string>;

/// Ranks are shell scripts. They share a folder, and `ready` and `await` order their steps.
class RunCommand : public ::testing::Test {
 protected:
  Process& start(const Words& flags, const std::string& script, Words before = {},
                 const std::string& input = "") {
    before.insert(before.end(), {COLLECTIVES_PROGRAM, "run"});
    before.insert(before.end(), flags.begin(), flags.end());
    const std::string helpers =
        "ready() { echo ${2:-$$} > new.$1; mv new.$1 $1; }; await() { until [ -e $1 ]; do sleep 0.01; done; "
        "}; ";
    before.insert(before.end(), {"--", "sh", "-c", helpers + script});
    return launchers_.emplace_back(before, folder_.path(), input);
  }

  /// The pid that a rank left with `ready`.
  int pid_of(const std::string& name) const {
    EXPECT_TRUE(eventually([&] { return !folder_.read(name).empty(); })) << name;
    return std::stoi(folder_.read(name));
  }
  void release(const std::string& name) const { folder_.write(name, "1"); }
  static bool ends(int pid) {
    return eventually([pid] { return process_state(pid) == '\0' || process_state(pid) == 'Z'; });
  }

 private:
  Scratch folder_;
  std::list<Process> launchers_;
};

}  // namespace collectives::detail
