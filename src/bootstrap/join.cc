#include "bootstrap/join.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "bootstrap/find_store.h"
#include "bootstrap/host.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/torch_store.h"
#include "net/address.h"
#include "net/retry.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// One rank's attempt to join one world.
class Joiner {
 public:
  Joiner(Launch launch, const JoinOptions& options)
      : launch_(std::move(launch)),
        options_(options),
        deadline_(deadline_after(options.config.timeout)),
        self_(identify_self(options.config)) {
    self_.note = options.note;
  }

  /// `board` is the caller's store, if there is one.
  Admission join(Store* board) const {
    if (launch_.size == 1) return describe({&self_, 1}, random_hex(16));
    try {
      if (board != nullptr) return join_posted(*board, {});
      if (launch_.store_host == StoreHost::torchrun) {
        TorchStore torch(launch_.store.host, launch_.store.port, deadline_);
        return join_posted(torch, torch.server_address());
      }
      return join_found([this] { return find_store(launch_, options_.config, deadline_); });
    } catch (const Error& error) {
      throw explain(error);
    }
  }

 private:
  Admission join_posted(Store& board, const std::string& likely_address) const {
    PostedStore posted(board, options_.name, self_.network, likely_address);
    try {
      return join_found([&] { return posted.find(launch_, options_.config, deadline_); });
    } catch (const Error& error) {
      // Two that claim rank 0 each wait at a store of their own, and only the key shows it.
      if (error.code() != ErrorCode::timeout || !posted.overwritten()) throw;
      throw Error(
          ErrorCode::contract_violation,
          fmt::format("another process claims rank 0, besides pid {} on {}", self_.pid, self_.host_name),
          {0});
    }
  }

  /// A rank can find the store of an earlier world just before it closes. It then starts again.
  Admission join_found(const std::function<StoreLink()>& find) const {
    for (const Retry retry(deadline_);;) {
      const StoreLink link = find();
      try {
        return meet_at(link);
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

  Admission meet_at(const StoreLink& link) const {
    StoreClient& store = *link.client;
    Identity self = self_;
    add_route(self, store.own_address(), store.server_address());
    const Meeting first = store.meet(fmt::format("{}{}/{}", opening_prefix, launch_.job, options_.name),
                                     launch_.rank, launch_.size, encode_identity(self), deadline_);
    std::vector<Identity> identities;
    identities.reserve(first.payloads.size());
    for (const std::string& payload : first.payloads) identities.push_back(decode_identity(payload));
    Admission admission = describe(identities, first.secret);

    admission.tcp_listener =
        listen_tcp(admission.members[static_cast<std::size_t>(launch_.rank)].addresses.front(), 0);
    // Everyone on the host can list these names, so they owe nothing to the secret.
    const std::string local_socket = "collectives-" + random_hex(12);
    admission.local_listener = listen_local(local_socket);
    // All ranks have come, so one that came at the last moment still gets time for this step.
    const Meeting second = store.meet("listeners/" + first.secret, launch_.rank, launch_.size,
                                      encode(local_port(admission.tcp_listener.get()), local_socket),
                                      std::max(deadline_, deadline_after(std::chrono::seconds(2))));
    for (std::size_t rank = 0; rank < admission.members.size(); ++rank) {
      WireReader reader(second.payloads[rank]);
      admission.members[rank].port = reader.get<std::uint16_t>();
      admission.members[rank].local_socket = reader.get<std::string>();
    }
    admission.server = link.server;
    admission.store = link.client;
    return admission;
  }

  /// All that follows from the ranks' identities.
  Admission describe(std::span<const Identity> identities, std::string secret) const {
    const std::vector<int> hosts = number_hosts(identities);
    const std::vector<int> machines = number_hosts(identities, &Identity::machine);
    const std::vector<std::string> addresses = choose_addresses(identities);
    Admission admission;
    admission.rank = launch_.rank;
    const auto own_host = hosts.begin() + launch_.rank;
    admission.local_rank =
        launch_.local_rank.value_or(static_cast<int>(std::count(hosts.begin(), own_host, *own_host)));
    admission.crowded = is_crowded(identities, self_.machine);
    admission.secret = std::move(secret);
    for (std::size_t rank = 0; rank < identities.size(); ++rank) {
      admission.members.push_back({.pid = identities[rank].pid,
                                   .host_name = identities[rank].host_name,
                                   .host = hosts[rank],
                                   .machine = machines[rank],
                                   .addresses = {addresses[rank]},
                                   .port = 0,
                                   .local_socket = {},
                                   .note = identities[rank].note});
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

  Launch launch_;
  const JoinOptions& options_;
  TimePoint deadline_;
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

Admission join_launch(const Launch& launch, const JoinOptions& options) {
  return Joiner(launch, options).join(nullptr);
}

}  // namespace collectives::detail
