#include "launch/nodes.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/directory.h"
#include "bootstrap/secret.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/server.h"
#include "net/address.h"
#include "net/retry.h"
#include "net/socket.h"
#include "net/tcp_health.h"

namespace collectives::detail {
namespace {

/// For a few bytes on a link that is open.
constexpr Milliseconds link_timeout = std::chrono::seconds(5);
/// A node whose kernel has not answered for this long is lost.
constexpr Milliseconds longest_silence = std::chrono::seconds(30);

constexpr const char* rendezvous_key = "launch/nodes";

constexpr std::string_view how_to_bring_a_node =
    "bring this node's ranks to it as newcomers: use --join HOST:PORT, or the same flags with "
    "COLLECTIVES_JOIN=1.";
constexpr int most_addresses_to_join = 8;

/// Handshakes in progress at a node's listener. The oldest makes room for a new one.
constexpr std::size_t most_handshakes = 64;

Rendezvous gather_nodes(StoreClient& store, const JobSpec& spec, const NodeInfo& own, TimePoint deadline) {
  try {
    return store.rendezvous(rendezvous_key, spec.node_rank, spec.nodes, own.pack(), deadline);
  } catch (const Error& error) {
    throw_error(error.code(),
                "the {} nodes could not meet (a rank here is a node rank): {}\nIf the job is running, {}",
                spec.nodes, error.what(), how_to_bring_a_node);
  }
}

/// The first connection that proves the key. The handshakes run side by side, so a silent one holds up none.
Connection accept_node_zero(const Fd& listener, const TlsKey& key, TimePoint deadline) {
  std::vector<Connection> pending;
  while (Clock::now() < deadline) {
    std::vector<pollfd> waits{{listener.get(), POLLIN, 0}};
    for (const Connection& connection : pending) waits.push_back({connection.fd(), POLLIN, 0});
    ::poll(waits.data(), waits.size(), static_cast<int>(time_left(deadline).count()));
    for (std::size_t index = 0; index < pending.size(); ++index) {
      try {
        if (waits[index + 1].revents != 0 && pending[index].handshake()) return std::move(pending[index]);
      } catch (const Error&) {
        pending[index] = {};
      }
    }
    std::erase_if(pending, [](const Connection& connection) { return !connection; });
    if (Fd socket = accept_connection(listener.get())) {
      if (pending.size() == most_handshakes) pending.erase(pending.begin());
      pending.emplace_back(std::move(socket), key, Connection::Role::server);
    }
  }
  throw_error(ErrorCode::timeout, "node 0 did not connect to this node's address, {} port {}",
              local_address(listener.get()), local_port(listener.get()));
}

/// Strangers at the node's port can crowd a handshake out, so one that is cut short is tried again.
Connection call_node(const NodeInfo& node, const TlsKey& key, TimePoint deadline) {
  for (const Retry retry(deadline);;) {
    Connection connection(connect_tcp(node.address, node.port, deadline), key, Connection::Role::client);
    try {
      shake_hands(connection, deadline);
      return connection;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost || !retry.pause()) throw;
    }
  }
}

}  // namespace

Nodes::Nodes(const JobSpec& spec, const Config& config)
    : spec_(spec), store_port_(spec.master_port), world_size_(spec.ranks) {
  // A job of one node is open to newcomers from other hosts only if it was given an address for them.
  const bool is_private = spec.nodes == 1 && (spec.master_port == 0 || is_loopback(spec.master_address));
  master_address_ = spec.nodes == 1 ? loopback_address : spec.master_address;
  const std::string secret = find_secret(config, {.store_host = StoreHost::launcher});
  if (!spec.join.empty()) {
    // Node 0 has been started again, and the members look for newcomers at its address.
    if (spec.node_rank == 0 && spec.master_port != 0)
      store_ = start_unless_taken({.scope = tcp_scope(is_private),
                                   .port = spec.master_port,
                                   .secret = secret,
                                   .logger = {config.log_level}});
    return;
  }
  if (spec.node_rank == 0) {
    store_ = std::make_shared<StoreServer>(StoreServerOptions{.scope = tcp_scope(is_private),
                                                              .port = spec.master_port,
                                                              .secret = secret,
                                                              .guarded_prefix = rendezvous_key,
                                                              .waits_for_duplicates = true,
                                                              .logger = {config.log_level}});
    store_port_ = store_->port();
  }
  if (spec.nodes > 1) rendezvous(secret, deadline_after(config.timeout));
}

Nodes::~Nodes() = default;

std::string Nodes::where_to_join() const {
  if (!spec_.join.empty()) return spec_.join;
  std::string list = format_endpoint(master_address_, store_port_);
  for (const std::string& address : other_addresses_) list += ',' + format_endpoint(address, store_port_);
  return list;
}

void Nodes::rendezvous(const std::string& secret, TimePoint deadline) {
  const bool is_local = spec_.node_rank == 0 || is_loopback(spec_.master_address);
  client_ = std::make_unique<StoreClient>(
      StoreAddress{.host = is_local ? "localhost" : spec_.master_address, .port = store_port_}, secret,
      deadline);
  if (const auto posted = read_directory(*client_, {}, deadline);
      posted && probe(*posted, identify_self({}).network) == Pulse::running)
    throw_error(ErrorCode::unavailable, "the job at {} is already running; {}", to_string(client_->address()),
                how_to_bring_a_node);
  NodeInfo own{.ranks = spec_.ranks, .keep_going = spec_.keep_going, .host = host_name()};
  Fd listener;
  if (spec_.node_rank != 0) {
    own.address = client_->own_address();
    listener = listen_tcp(own.address, 0);
    own.port = local_port(listener.get());
  }
  const Rendezvous met = gather_nodes(*client_, spec_, own, deadline);

  std::vector<NodeInfo> all;
  std::vector<std::string> names;
  world_size_ = 0;
  for (int node = 0; node < spec_.nodes; ++node) {
    const NodeInfo& other = all.emplace_back(NodeInfo::unpack(met.payloads.at(all.size())));
    if (other.keep_going != own.keep_going) {
      throw_invalid(
          "nodes {} and {} differ on --keep-going, which --max-replacements implies; give it on every node "
          "or on none",
          spec_.node_rank, node);
    }
    if (node == spec_.node_rank) first_rank_ = world_size_;
    std::vector<int> ranks(static_cast<std::size_t>(other.ranks));
    std::iota(ranks.begin(), ranks.end(), world_size_);
    names.push_back(fmt::format("node {} ({} on {})", node, format_ranks(ranks), other.host));
    world_size_ += other.ranks;
  }

  for (int step = 0; step < std::min(spec_.nodes, most_addresses_to_join); ++step) {
    const std::string& address = all[(spec_.node_rank + step) % spec_.nodes].address;
    if (!address.empty()) other_addresses_.push_back(address);
  }

  const TlsKey key(met.secret);
  deadline = deadline_after(longest_silence);
  if (listener) {
    add_link(accept_node_zero(listener, key, deadline), names[0]);
    return;
  }
  for (std::size_t node = 1; node < all.size(); ++node) {
    try {
      add_link(call_node(all[node], key, deadline), names[node]);
    } catch (const Error& error) {
      throw_error(error.code(), "cannot reach the launcher of {}: {}", names[node], error.what());
    }
  }
}

void Nodes::add_link(Connection connection, std::string name) {
  close_when_cut_off(connection.fd(), longest_silence);
  links_.push_back({.connection = std::move(connection), .name = std::move(name)});
}

void Nodes::add_waits(std::vector<pollfd>& waits) const {
  for (const Link& link : links_) waits.push_back({link.connection.fd(), POLLIN, 0});
}

void Nodes::send(bool finished) {
  // Node 0 would take an end that it has heard of already for the latest.
  if (spec_.keep_going && spec_.node_rank != 0 && !std::exchange(has_unreported_ends_, false))
    return send({.finished = finished});
  send({finished, any_succeeded_, (spec_.keep_going ? last_loss_ : failure_).value_or(JobFailure{})});
}

void Nodes::pass_on_left_out(const std::string& process) { send({.left_out = process}); }

void Nodes::send(const NodeMessage& message) {
  const std::string frame = message.frame();
  for (Link& link : links_) {
    try {
      if (link.connection) write_all(link.connection, frame, deadline_after(link_timeout));
    } catch (const Error&) {
      ::shutdown(link.connection.fd(), SHUT_RDWR);  // so that receive() reports it
    }
  }
}

void Nodes::receive() {
  for (Link& link : links_) {
    if (!link.connection) continue;
    try {
      read_from(link);
    } catch (const Error&) {
      link.connection = {};
      if (std::exchange(link.finished, true)) continue;
      const std::string text = "lost the launcher of " + link.name;
      if (!spec_.keep_going) {
        fail({text});
      } else if (spec_.notify) {
        spec_.notify(text + "; the other ranks go on");
      }
      announce_end();
    }
  }
}

void Nodes::read_from(Link& link) {
  std::array<char, 4096> buffer{};
  while (const std::size_t count = link.connection.read(std::as_writable_bytes(std::span(buffer)))) {
    link.received.append(buffer.data(), count);
    while (const auto message = NodeMessage::take_from(link.received)) handle(link, *message);
  }
}

void Nodes::handle(Link& link, const NodeMessage& message) {
  if (!message.left_out.empty()) {
    left_out_.push_back(message.left_out);
    if (spec_.node_rank == 0) send(message);
    return;
  }
  const JobFailure& cause = message.cause;
  if (spec_.keep_going) {
    if (message.any_succeeded) note_end(std::nullopt);
    if (!cause.text.empty()) note_end(cause);
  } else if (!cause.text.empty()) {
    // When two nodes fail at once, all go by the one that node 0 heard of first.
    if (spec_.node_rank == 0) {
      fail(cause);
    } else {
      failure_ = cause;
    }
  }
  if (message.finished) {
    link.finished = true;
    announce_end();
  }
}

void Nodes::fail(const JobFailure& failure) {
  if (failure_) return;
  failure_ = failure;
  if (!spec_.keep_going) send(/*finished=*/false);
}

void Nodes::note_end(const std::optional<JobFailure>& loss) {
  any_succeeded_ = any_succeeded_ || !loss;
  last_loss_ = loss;
  has_unreported_ends_ = true;
}

void Nodes::report_ends() {
  if (has_unreported_ends_ && spec_.keep_going && spec_.node_rank != 0 && !failure_) send(/*finished=*/false);
}

void Nodes::finish() {
  if (failure_ && spec_.keep_going) return;  // it just leaves, and the others report it as lost
  finished_ = true;
  if (spec_.node_rank != 0) send(/*finished=*/true);
  announce_end();
}

void Nodes::announce_end() {
  if (spec_.node_rank == 0 && all_finished()) send(/*finished=*/true);
}

bool Nodes::all_finished() const noexcept {
  return finished_ && std::ranges::all_of(links_, [](const Link& link) { return link.finished; });
}

}  // namespace collectives::detail
