#pragma once

#include "backends/backend.h"

namespace collectives::detail {

/// A collective whose buffers are larger than this is staged in pieces of this size. It is not tuned: it
/// is meant to dwarf the cost of starting a copy, and to keep a group's pinned memory at 8 MiB.
inline constexpr std::size_t staging_piece_bytes = std::size_t{2} << 20;

/// Lets a CPU backend take buffers on `device`, which may be the CPU. If one member of a team is wrapped
/// like this, all must be: they cut large calls into the same pieces, wherever their own buffers are.
std::unique_ptr<Backend> with_staging(std::unique_ptr<Backend> cpu, Device device, Team& team);

}  // namespace collectives::detail
