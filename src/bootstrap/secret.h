// The job's secret, which keys every TCP connection to its store.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/config.h"
#include "bootstrap/launcher_env.h"

namespace collectives::detail {

inline constexpr std::string_view different_secrets =
    "the secrets differ. Set COLLECTIVES_TOKEN to one random value, such as the output of `openssl rand -hex "
    "16`, for the whole job, or give all hosts the same ~/.collectives/token";

/// COLLECTIVES_TOKEN, or else the launcher's secret, or else the user's. A world that a framework forms
/// `may_be_part` of the launcher's job.
std::string find_secret(const Config& config, const LaunchInfo& launch, bool may_be_part = false);

/// The random key that Open MPI's mpirun gives to the ranks of a job, if it started `world_size` ranks, or
/// more where that `may_be_part`. Empty otherwise: MPICH, Slurm and torchrun give only names and numbers that
/// other users can see.
std::string launcher_secret(int world_size, bool may_be_part,
                            const Environment& environment = environment_variable);

/// Where the user's secret may lie, best first. The home folder serves all hosts that share it, and the rest
/// serve one host.
std::vector<std::string> secret_folders();

/// What the file `token` holds in the first of `folders` that has it or can take a new one. Processes that
/// start at once, on any hosts, get the same secret. Throws invalid_argument if other users could read or
/// have written the file, or if no folder will do.
std::string user_secret(const std::vector<std::string>& folders = secret_folders());

}  // namespace collectives::detail
