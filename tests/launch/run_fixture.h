#pragma once

#include <gtest/gtest.h>
#include <netinet/in.h>

#include <list>
#include <string>
#include <vector>

#include "launch/process.h"
#include "net/socket.h"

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

/// Launchers that play the nodes of one job, on loopback.
class SeveralNodes : public RunCommand {
 protected:
  void SetUp() override {
    // Bound but not listening: no other program is given this port, and node 0 can still take it.
    const int on = 1;
    ASSERT_EQ(::setsockopt(reserved_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    ASSERT_EQ(::bind(reserved_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  }

  std::string port() const { return std::to_string(local_port(reserved_.get())); }

  Process& node(int index, int nodes, Words flags, const std::string& script, const Words& before = {}) {
    flags.insert(flags.end(), {"--nnodes", std::to_string(nodes), "--node-rank", std::to_string(index),
                               "--master-addr", "127.0.0.1", "--master-port", port()});
    return start(flags, script, before);
  }

 private:
  Fd reserved_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

}  // namespace collectives::detail
