#include "bootstrap/admission.h"

#include "base/text.h"
#include "net/socket.h"

namespace collectives::detail {

std::vector<int> world_ranks_of(std::span<const Member> members, std::span<const int> indices) {
  std::vector<int> world_ranks;
  for (const int index : indices) world_ranks.push_back(members[index].world_rank);
  return world_ranks;
}

Listeners::Listeners(Identity& self, bool on_network)
    : loopback(listen_tcp(loopback_address, 0)), network(on_network ? listen_tcp_everywhere(0) : Fd()) {
  self.loopback_port = local_port(loopback.get());
  if (network) self.network_port = local_port(network.get());
  // Everyone on the host can list these names, so they owe nothing to the secret.
  self.local_socket = "collectives-" + random_hex(12);
  local = listen_local(self.local_socket);
}

Admission admit(std::shared_ptr<Job> job, Membership membership, int rank, Listeners listeners) {
  std::vector<Identity>& identities = membership.identities;
  const std::vector<int> hosts = number_hosts(identities);
  const std::vector<int> machines = number_hosts(identities, &Identity::machine);
  std::vector<std::vector<std::string>> addresses = choose_addresses(identities, rank, job->interfaces);
  const auto own_host = hosts.begin() + rank;
  const Identity& self = identities[rank];
  Admission admission;
  admission.rank = rank;
  admission.local_rank = job->self.local_rank =
      self.local_rank >= 0 ? self.local_rank
                           : static_cast<int>(std::count(hosts.begin(), own_host, *own_host));
  job->self.world_rank = self.world_rank;
  job->self.original_rank = self.original_rank;
  admission.crowded = is_crowded(identities, self.machine);
  admission.is_one_network = is_one_network(identities);
  admission.secret = std::move(membership.secret);
  admission.next_world_rank = membership.next_world_rank;
  admission.generation = membership.generation;
  admission.tcp_listener = std::move(admission.is_one_network ? listeners.loopback : listeners.network);
  admission.local_listener = std::move(listeners.local);
  admission.job = std::move(job);
  admission.members.reserve(identities.size());
  for (std::size_t index = 0; index < identities.size(); ++index) {
    Identity& identity = identities[index];
    admission.members.push_back(
        {.world_rank = identity.world_rank,
         .pid = identity.pid,
         .host_name = std::move(identity.host_name),
         .host = hosts[index],
         .machine = machines[index],
         .addresses = std::move(addresses[index]),
         .port = admission.is_one_network ? identity.loopback_port : identity.network_port,
         .local_socket = std::move(identity.local_socket),
         .note = std::move(identity.note),
         .original_rank = identity.original_rank,
         .is_at_store = identity.is_at_store != 0,
         .launcher_socket = std::move(identity.launcher_socket)});
  }
  return admission;
}

}  // namespace collectives::detail
