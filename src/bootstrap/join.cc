#include "bootstrap/join.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "bootstrap/addresses.h"
#include "bootstrap/find_store.h"
#include "bootstrap/host.h"
#include "bootstrap/published_store.h"
#include "bootstrap/secret.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/torch_store.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// One rank's attempt to join one world.
class Joiner {
 public:
  Joiner(LaunchInfo launch, const JoinOptions& options)
      : launch_(std::move(launch)),
        options_(options),
        deadline_(deadline_after(options.config.timeout)),
        interfaces_(options.config.interface_name),
        self_(identify_self(options.config)) {
    self_.note = options.note;
    // Such ranks reach their store over loopback, even where a sandbox gives each another boot id.
    if (launch_.one_host) self_.network = "one-host";
  }

  /// `outer` is the caller's store, if there is one.
  Admission join(Store* outer) const {
    if (launch_.size == 1) return describe({self_}, random_hex(16));
    try {
      const StoreAccess access{.secret = find_secret(options_.config, launch_, outer != nullptr),
                               .deadline = deadline_,
                               .logger = {options_.config.log_level, launch_.rank}};
      // A framework that passes its store has usually found that at MASTER_ADDR.
      if (outer != nullptr)
        return join_published(*outer, environment_variable("MASTER_ADDR").value_or(""), access);
      if (launch_.store_host == StoreHost::torchrun) {
        TorchStore torch(launch_.store.host, launch_.store.port, deadline_);
        return join_published(torch, torch.server_address(), access);
      }
      return join_found([&] { return find_store(launch_, access); });
    } catch (const Error& error) {
      throw explain(error);
    }
  }

 private:
  Admission join_published(Store& outer, const std::string& outer_host, const StoreAccess& access) const {
    PublishedStore store(outer, interfaces_,
                         {.world_name = options_.name, .network = self_.network, .outer_host = outer_host});
    try {
      return join_found([&] { return store.find(launch_, access); });
    } catch (const Error& error) {
      // Two that claim rank 0 each wait at a store of their own, and only the key shows it.
      if (error.code() != ErrorCode::timeout || !store.overwritten()) throw;
      throw Error(
          ErrorCode::contract_violation,
          fmt::format("another process claims rank 0, besides pid {} on {}", self_.pid, self_.host_name),
          {0});
    }
  }

  /// A rank can find the store of an earlier world just before it closes. It then starts again.
  Admission join_found(const std::function<StoreHandle()>& find) const {
    for (const Retry retry(deadline_);;) {
      const StoreHandle store = find();
      try {
        return rendezvous_at(store);
      } catch (const Error& error) {
        if (error.what() == foreign_store) throw_port_taken(launch_.store, foreign_store);
        const bool store_failed = error.culprits().empty() && (error.code() == ErrorCode::unavailable ||
                                                               error.code() == ErrorCode::timeout);
        if (!store_failed) throw;
        if (retry.pause()) continue;
        if (launch_.store_host == StoreHost::launcher) throw;
        throw Error(ErrorCode::timeout, fmt::format("rank 0 hosts the store, and {}", error.what()), {0});
      }
    }
  }

  Admission rendezvous_at(const StoreHandle& store) const {
    Identity self = self_;
    interfaces_.describe(self, store.client->own_address(), store.client->server_address());
    // Only the rendezvous shows whether the world is on one machine. Listening in both ways beforehand saves
    // a second rendezvous.
    Fd loopback_listener = listen_tcp(loopback_address, 0);
    self.loopback_port = local_port(loopback_listener.get());
    Fd network_listener = launch_.one_host ? Fd() : listen_tcp_everywhere(0);
    if (network_listener) self.network_port = local_port(network_listener.get());
    // Everyone on the host can list these names, so they owe nothing to the secret.
    self.local_socket = "collectives-" + random_hex(12);
    Fd local_listener = listen_local(self.local_socket);

    Rendezvous met = store.client->rendezvous(fmt::format("{}{}/{}", join_prefix, launch_.job, options_.name),
                                              launch_.rank, launch_.size, encode_identity(self), deadline_);
    std::vector<Identity> identities;
    identities.reserve(met.payloads.size());
    for (const std::string& payload : met.payloads) identities.push_back(decode_identity(payload));
    Fd& tcp_listener = is_one_network(identities) ? loopback_listener : network_listener;

    Admission admission = describe(std::move(identities), std::move(met.secret));
    admission.tcp_listener = std::move(tcp_listener);
    admission.local_listener = std::move(local_listener);
    admission.server = store.server;
    admission.store = store.client;
    return admission;
  }

  /// All that follows from the ranks' identities.
  Admission describe(std::vector<Identity> identities, std::string secret) const {
    const std::vector<int> hosts = number_hosts(identities);
    const std::vector<int> machines = number_hosts(identities, &Identity::machine);
    const bool one_network = is_one_network(identities);
    std::vector<std::vector<std::string>> addresses = choose_addresses(identities, launch_.rank, interfaces_);
    Admission admission;
    admission.rank = launch_.rank;
    const auto own_host = hosts.begin() + launch_.rank;
    admission.local_rank =
        launch_.local_rank.value_or(static_cast<int>(std::count(hosts.begin(), own_host, *own_host)));
    admission.crowded = is_crowded(identities, self_.machine);
    admission.secret = std::move(secret);
    admission.members.reserve(identities.size());
    for (std::size_t rank = 0; rank < identities.size(); ++rank) {
      Identity& identity = identities[rank];
      admission.members.push_back({.pid = identity.pid,
                                   .host_name = std::move(identity.host_name),
                                   .host = hosts[rank],
                                   .machine = machines[rank],
                                   .addresses = std::move(addresses[rank]),
                                   .port = one_network ? identity.loopback_port : identity.network_port,
                                   .local_socket = std::move(identity.local_socket),
                                   .note = std::move(identity.note)});
    }
    return admission;
  }

  Error explain(const Error& error) const {
    std::string message =
        fmt::format("init() failed on rank {} of {}{}: {}", launch_.rank, launch_.size,
                    options_.name.empty() ? "" : " in " + quote(options_.name), error.what());
    if (error.code() == ErrorCode::timeout) {
      message += fmt::format(
          "\nCheck that every rank starts and calls init(), or raise the timeout of {} "
          "(COLLECTIVES_TIMEOUT).",
          format_duration(options_.config.timeout));
    }
    return {error.code(), message, error.culprits()};
  }

  LaunchInfo launch_;
  const JoinOptions& options_;
  TimePoint deadline_;
  Interfaces interfaces_;
  Identity self_;
};

}  // namespace

Admission join_from_environment(const JoinOptions& options) { return join_launch(read_launch(), options); }

Admission join_at(int rank, int size, std::string_view address, const JoinOptions& options) {
  return join_launch(launch_at(rank, size, address), options);
}

Admission join_through(int rank, int size, Store& store, const JoinOptions& options) {
  check_rank(rank, size);
  return Joiner({.rank = rank, .size = size}, options).join(&store);
}

Admission join_launch(const LaunchInfo& launch, const JoinOptions& options) {
  return Joiner(launch, options).join(nullptr);
}

}  // namespace collectives::detail
