// From what the members of a world have said of themselves to what each needs in order to reach the others.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "bootstrap/job.h"

namespace collectives::detail {

struct Member {
  /// The number that users see. Once ranks have come and gone, it is no longer the member's index.
  int world_rank = 0;
  int pid = 0;
  std::string host_name;
  /// Hosts are numbered from 0 in the order of their first members. Ranks of one host can reach each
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
  // As in Identity.
  int original_rank = 0;
  bool is_at_store = false;
  std::string launcher_socket;
};

/// The world ranks of the members with these indices.
std::vector<int> world_ranks_of(std::span<const Member> members, std::span<const int> indices);

/// What all members of a world have in common.
struct Membership {
  std::vector<Identity> identities;
  /// Random, known only to the members, and new for every membership.
  std::string secret;
  /// No member has ever had this one, or a higher one.
  int next_world_rank = 0;
  /// How many memberships the job has had before this one.
  int generation = 0;
};

/// Only the membership shows whether a world is on one machine. Listening in both ways beforehand saves
/// asking twice.
struct Listeners {
  Listeners() = default;
  /// Says in `self` where they are.
  Listeners(Identity& self, bool on_network);

  Fd loopback;
  Fd network;
  Fd local;
};

/// What a rank holds once all ranks have met. The first world of a job of one has no listeners.
struct Admission {
  /// Its index in `members`.
  int rank = 0;
  /// The launcher's, or else the rank's position among those of its host.
  int local_rank = 0;
  /// Whether this machine has more of the world's ranks than they have cores or CPU quota for.
  bool crowded = false;
  /// Whether the members listen on loopback alone.
  bool is_one_network = true;
  std::vector<Member> members;
  // As in Membership.
  std::string secret;
  int next_world_rank = 0;
  int generation = 0;
  /// Non-blocking, and listening at this rank's port on all its addresses, and at its local_socket.
  Fd tcp_listener;
  Fd local_listener;
  std::shared_ptr<Job> job;
  /// Invitation::welcome. Only a newcomer has one.
  std::string welcome;
};

Admission admit(std::shared_ptr<Job> job, Membership membership, int rank, Listeners listeners);

}  // namespace collectives::detail
