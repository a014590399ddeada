// From a launcher's variables, an address or a caller's store to the list of a world's members.
#pragma once

#include <collectives/store.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/config.h"
#include "base/fd.h"

namespace collectives::detail {

class StoreClient;
class StoreServer;
struct LaunchInfo;

struct Member {
  int pid = 0;
  std::string host_name;
  /// Hosts are numbered from 0 in the order of their lowest ranks. Ranks of one host can reach each
  /// other's abstract Unix sockets, and so can share memory.
  int host = 0;
  /// Numbered likewise. Containers on one machine may be several hosts.
  int machine = 0;
  /// Numeric, and never empty: where this rank may reach it, best first. Loopback when the world is on one
  /// machine.
  std::vector<std::string> addresses;
  std::uint16_t port = 0;
  /// The name of its abstract Unix socket, without the leading zero byte.
  std::string local_socket;
  /// Its JoinOptions::note.
  std::string note;
};

struct JoinOptions {
  /// Its timeout bounds the whole join.
  Config config;
  /// Tells apart worlds that start at the same time.
  std::string name;
  /// Bytes for every other rank to read.
  std::string note;
};

/// What a rank holds once all ranks have met. A world of one has no store and no listeners.
struct Admission {
  int rank = 0;
  /// The launcher's, or else the rank's position among those of its host.
  int local_rank = 0;
  /// Whether this machine has more of the world's ranks than they have cores or CPU quota for.
  bool crowded = false;
  std::vector<Member> members;
  /// Random, known only to the members, and new for every world.
  std::string secret;
  /// Non-blocking, and listening at this rank's port on all its addresses, and at its local_socket.
  Fd tcp_listener;
  Fd local_listener;
  /// Set on the rank that hosts the store.
  std::shared_ptr<StoreServer> server;
  std::shared_ptr<StoreClient> store;
};

/// These fail on every rank that came, naming the ranks at fault, when a rank never comes, two claim one
/// rank, or world sizes or library versions differ.
Admission join_from_environment(const JoinOptions& options);
Admission join_at(int rank, int size, std::string_view address, const JoinOptions& options);
Admission join_through(int rank, int size, Store& store, const JoinOptions& options);
Admission join_launch(const LaunchInfo& launch, const JoinOptions& options);

}  // namespace collectives::detail
