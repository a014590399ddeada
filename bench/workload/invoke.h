#pragma once

#include <collectives/communicator.h>

#include <cstring>

#include "workload/case.h"

namespace collectives::bench {

/// Makes the call through the library's public API.
inline void invoke(Communicator& group, const Case& call, const Arguments& arguments,
                   const CallOptions& options = {}) {
  const auto& [in, out] = arguments;
  switch (call.collective) {
    case Collective::all_reduce:
      return group.all_reduce(in, out, call.op, options);
    case Collective::reduce:
      return group.reduce(in, out, call.root, call.op, options);
    case Collective::reduce_scatter:
      return group.reduce_scatter(in, out, call.op, options);
    case Collective::broadcast:
      return group.broadcast(out, call.root, options);
    case Collective::all_gather:
      return group.all_gather(in, out, options);
    case Collective::gather:
      return group.gather(in, out, call.root, options);
    case Collective::scatter:
      return group.scatter(in, out, call.root, options);
    case Collective::all_to_all:
      return group.all_to_all(in, out, options);
    case Collective::sendrecv:
      return group.exchange({Transfer::send(in, (group.rank() + 1) % call.ranks),
                             Transfer::recv(out, (group.rank() + call.ranks - 1) % call.ranks)},
                            options);
    case Collective::barrier:
      return group.barrier(options);
    case Collective::round_trip: {
      const int rank = group.rank();
      if (rank % 2 == 0) group.send(in, rank ^ 1, 0, options);
      group.recv(out, rank ^ 1, 0, options);
      if (rank % 2 == 1) group.send(in, rank ^ 1, 0, options);
      return;
    }
    case Collective::copy:
      std::memcpy(out.data(), in.data(), in.size_bytes());
      return;
  }
}

}  // namespace collectives::bench
