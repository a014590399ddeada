// The variables and the cores that each process of a node starts with.
#pragma once

#include "launch/cores.h"
#include "launch/nodes.h"
#include "launch/reaper.h"

namespace collectives::detail {

/// This process's variables with those changes, each as "NAME=value".
std::vector<std::string> environment_with(const EnvironmentChanges& changes);

class RankSetup {
 public:
  /// `token` is the secret that the launcher passes on, if any.
  RankSetup(const JobSpec& spec, const Nodes& nodes, std::string token);

  /// `socket` is the process's COLLECTIVES_LAUNCHER_SOCKET, or empty.
  ProcessSpec describe(int local_rank, bool is_newcomer, const std::string& socket) const;

 private:
  EnvironmentChanges variables(int local_rank) const;

  const JobSpec& spec_;
  const Nodes& nodes_;
  std::string token_;
  std::vector<CpuList> shares_;
  /// A rank's share of the CPU quota, or zero if there is none to share.
  int quota_ = 0;
};

}  // namespace collectives::detail
