// Ranks as threads of one process, which is the only way in which ThreadSanitizer sees them together.
#pragma once

#include <collectives/collectives.h>

#include "soak/call.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {

/// Runs `body` on every rank of a new world. No rank leaves it before all have finished.
inline void on_ranks(int size, const std::function<void(GroupCoordinator&)>& body,
                     BackendKind backend = BackendKind::shm) {
  const ReservedPort port;
  on_threads(size, [&](int rank) {
    GroupCoordinator world =
        init(rank, size, port.address(),
             {.cpu_backend = backend, .device_backend = backend, .timeout = ample, .device = Device::cpu()});
    body(world);
    return world;
  });
}

/// It writes to its buffers as soon as the call has ended, so any later access by the library is a race.
inline void check_call(Communicator& group, const soak::Call& call) {
  soak::CheckedCall checked(call, group.rank(), group.size());
  try {
    checked.start(group, {});
    checked.finish();
  } catch (const Error&) {
    checked.poison();
    throw;
  }
  EXPECT_EQ(checked.check(), "") << "kind " << static_cast<int>(call.kind) << ", count " << call.count;
  checked.poison();
}

/// Every collective and every way to transfer.
inline void check_every_kind(Communicator& group, std::size_t count) {
  for (int kind = 0; kind <= static_cast<int>(soak::Kind::isend_irecv); ++kind) {
    check_call(group, {.kind = static_cast<soak::Kind>(kind), .count = count, .root = 1, .key = kind});
  }
}

}  // namespace collectives::detail
