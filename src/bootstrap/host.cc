#include "bootstrap/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "base/hash.h"
#include "base/text.h"
#include "base/wire.h"
#include "net/address.h"

namespace collectives::detail {
namespace {

std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  // A rank that cannot tell where it is must not be taken for anyone's neighbour.
  return id.empty() ? random_hex(16) : id;
}

std::string namespace_id(std::string_view kind) {
  struct stat status{};
  for (const char* self : {"thread-self", "self"}) {
    if (::stat(fmt::format("/proc/{}/ns/{}", self, kind).c_str(), &status) == 0) {
      return std::to_string(status.st_ino);
    }
  }
  return "none";  // the kernel has no such namespaces
}

/// Every rank holds every rank's ids, so they are short enough for a string to keep without allocating.
std::string short_id(std::string_view text) { return fmt::format("{:015x}", hash_text(text) >> 4U); }

}  // namespace

Identity identify_self(const Config& config) {
  Identity self{.pid = ::getpid(),
                .host_name = host_name(),
                .machine = short_id(boot_id()),
                .cores = affinity_mask(),
                .quotas = cpu_quotas(),
                .launcher_socket = config.launcher_socket};
  self.network = short_id(fmt::format("{}/{}", self.machine, namespace_id("net")));
  // COLLECTIVES_HOST_ID never joins ranks that could not use each other's Unix sockets.
  self.host = short_id(fmt::format("{}/{}/{}", self.network, ::geteuid(),
                                   config.host_id.empty() ? namespace_id("ipc") : "=" + config.host_id));
  return self;
}

std::string encode_identity(const Identity& identity) {
  return encode(identity.pid, identity.host_name, identity.machine, identity.network, identity.host,
                identity.cores, identity.quotas, identity.addresses, identity.knows_best_address,
                identity.user_chose_interfaces, identity.store_address, identity.loopback_port,
                identity.network_port, identity.local_socket, identity.note, identity.world_rank,
                identity.original_rank, identity.local_rank, identity.is_at_store, identity.launcher_socket);
}

Identity decode_identity(std::string_view bytes) {
  WireReader reader(bytes);
  return {.pid = reader.get<int>(),
          .host_name = reader.get<std::string>(),
          .machine = reader.get<std::string>(),
          .network = reader.get<std::string>(),
          .host = reader.get<std::string>(),
          .cores = reader.get<std::string>(),
          .quotas = reader.get<std::vector<CpuQuota>>(),
          .addresses = reader.get<std::vector<std::string>>(),
          .knows_best_address = reader.get<std::uint8_t>(),
          .user_chose_interfaces = reader.get<std::uint8_t>(),
          .store_address = reader.get<std::string>(),
          .loopback_port = reader.get<std::uint16_t>(),
          .network_port = reader.get<std::uint16_t>(),
          .local_socket = reader.get<std::string>(),
          .note = reader.get<std::string>(),
          .world_rank = reader.get<int>(),
          .original_rank = reader.get<int>(),
          .local_rank = reader.get<int>(),
          .is_at_store = reader.get<std::uint8_t>(),
          .launcher_socket = reader.get<std::string>()};
}

std::vector<int> number_hosts(std::span<const Identity> ranks, std::string Identity::* place) {
  std::map<std::string_view, int> numbers;
  std::vector<int> hosts;
  for (const Identity& rank : ranks) {
    hosts.push_back(numbers.try_emplace(rank.*place, static_cast<int>(numbers.size())).first->second);
  }
  return hosts;
}

bool is_one_network(std::span<const Identity> ranks) {
  return std::ranges::all_of(ranks,
                             [&](const Identity& rank) { return rank.network == ranks.front().network; });
}

bool is_crowded(std::span<const Identity> ranks, std::string_view machine) {
  std::string mask;
  int neighbours = 0;
  std::map<std::uint64_t, std::int64_t> millicores_wanted;  // by control group
  for (const Identity& rank : ranks) {
    if (rank.machine != machine) continue;
    ++neighbours;
    mask.resize(std::max(mask.size(), rank.cores.size()));
    for (std::size_t index = 0; index < rank.cores.size(); ++index) {
      mask[index] = static_cast<char>(mask[index] | rank.cores[index]);
    }
    for (const CpuQuota& quota : rank.quotas) {
      millicores_wanted[quota.group] += 1000;
      if (millicores_wanted[quota.group] > quota.millicores) return true;
    }
  }
  return neighbours > count_cpus(mask);
}

}  // namespace collectives::detail
