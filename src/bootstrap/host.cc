#include "bootstrap/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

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

std::string first_in_family(std::span<const std::string> addresses, bool ipv6) {
  const auto found = std::ranges::find(addresses, ipv6, is_ipv6);
  return found == addresses.end() ? std::string() : *found;
}

}  // namespace

Identity identify_self(const Config& config) {
  Identity self{.pid = ::getpid(),
                .host_name = host_name(),
                .machine = boot_id(),
                .cores = affinity_mask(),
                .quotas = cpu_quotas()};
  self.network = fmt::format("{}/{}", self.machine, namespace_id("net"));
  // COLLECTIVES_HOST_ID never joins ranks that could not use each other's Unix sockets.
  self.host = fmt::format("{}/{}/{}", self.network, ::geteuid(),
                          config.host_id.empty() ? namespace_id("ipc") : "=" + config.host_id);
  if (!config.interface_name.empty()) self.addresses = addresses_of_interface(config.interface_name);
  return self;
}

void add_route(Identity& identity, const std::string& own_address, const std::string& store_address) {
  if (own_address.empty() || is_loopback(own_address)) return;
  identity.store_address = store_address;
  if (!identity.addresses.empty()) return;
  identity.addresses = {own_address};
  // The interface's other addresses serve when the other ranks lack this one's family.
  const std::vector<InterfaceAddress> all = interface_addresses();
  const auto used = std::ranges::find(all, own_address, &InterfaceAddress::address);
  if (used == all.end()) return;
  for (const auto& [interface, address] : all) {
    if (interface == used->interface && address != own_address) identity.addresses.push_back(address);
  }
}

std::string encode_identity(const Identity& identity) {
  return encode(identity.pid, identity.host_name, identity.machine, identity.network, identity.host,
                identity.cores, identity.quotas, identity.addresses, identity.store_address, identity.note);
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
          .store_address = reader.get<std::string>(),
          .note = reader.get<std::string>()};
}

std::vector<int> number_hosts(std::span<const Identity> ranks, std::string Identity::* place) {
  std::map<std::string_view, int> numbers;
  std::vector<int> hosts;
  for (const Identity& rank : ranks) {
    hosts.push_back(numbers.emplace(rank.*place, static_cast<int>(numbers.size())).first->second);
  }
  return hosts;
}

std::vector<std::string> choose_addresses(std::span<const Identity> ranks) {
  const auto is_elsewhere = [&](const Identity& rank) { return rank.network != ranks.front().network; };
  const auto knowing =
      std::ranges::find_if(ranks, [](const Identity& rank) { return !rank.addresses.empty(); });
  if (knowing == ranks.end() || std::ranges::none_of(ranks, is_elsewhere)) {
    std::vector<std::string> addresses(ranks.size(), loopback_address);
    return addresses;
  }

  // A rank with no address of its own is on the store's machine, and is reached as the store was.
  std::vector<std::string> store_addresses;
  for (const Identity& rank : ranks) {
    if (!rank.store_address.empty()) store_addresses.push_back(rank.store_address);
  }
  const bool prefer_ipv6 = is_ipv6(knowing->addresses.front());
  std::vector<int> lacking;
  for (const bool ipv6 : {prefer_ipv6, !prefer_ipv6}) {
    std::vector<std::string> addresses;
    for (const Identity& rank : ranks) {
      addresses.push_back(first_in_family(rank.addresses.empty() ? store_addresses : rank.addresses, ipv6));
      if (addresses.back().empty() && ipv6 == prefer_ipv6) {
        lacking.push_back(static_cast<int>(addresses.size()) - 1);
      }
    }
    if (std::ranges::none_of(addresses, &std::string::empty)) return addresses;
  }
  throw Error(ErrorCode::unavailable,
              fmt::format("the ranks share no address family: there is no {} address for {}. Set "
                          "COLLECTIVES_SOCKET_IFNAME to the interface that connects the hosts.",
                          prefer_ipv6 ? "IPv6" : "IPv4", format_ranks(lacking)),
              lacking);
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
