// Joining a job. Each call makes a world of its own: a process may hold several. Worlds that start at
// the same time need different names.
//
// With COLLECTIVES_JOIN set, the process is a newcomer: each of these waits until a running job admits it in
// repair() or grow(), and throws ErrorCode::unavailable if the job ends first.
#pragma once

#include <collectives/group.h>
#include <collectives/store.h>

#include <string_view>

namespace collectives {

/// Takes the rank and the address from the launcher: `collectives run`, torchrun, Open MPI, MPICH or
/// Slurm. With none of their variables set, the world has one rank.
GroupCoordinator init(const GroupOptions& options = {});

/// Reads nothing from a launcher. Rank 0 listens on `address`, "host:port" or "[ipv6]:port".
GroupCoordinator init(int rank, int size, std::string_view address, const GroupOptions& options = {});

/// Reads nothing from a launcher. The ranks find each other through `store`.
GroupCoordinator init(int rank, int size, Store& store, const GroupOptions& options = {});

}  // namespace collectives
