#include "launch/nodes.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "base/wire.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/server.h"
#include "net/address.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// For a few bytes on a link that is open.
constexpr Milliseconds link_timeout = std::chrono::seconds(5);
/// A node whose kernel has not answered for this long is lost.
constexpr int silence_seconds = 30;

constexpr const char* meeting_key = "launch/nodes";

/// What a node brings to the meeting.
struct Introduction {
  int ranks = 0;
  int keep_going = 0;
  std::string host{};
  std::string address{};
  std::uint16_t port = 0;

  std::string pack() const { return encode(ranks, keep_going, host, address, port); }
  static Introduction unpack(std::string_view bytes) {
    WireReader reader(bytes);
    return {reader.get<int>(), reader.get<int>(), reader.get<std::string>(), reader.get<std::string>(),
            reader.get<std::uint16_t>()};
  }
};

Meeting meet_in(StoreClient& store, const JobSpec& spec, const Introduction& own, TimePoint deadline) {
  try {
    return store.meet(meeting_key, spec.node_rank, spec.nodes, own.pack(), deadline);
  } catch (const Error& error) {
    throw_error(error.code(), "the {} nodes could not meet (a rank here is a node rank): {}", spec.nodes,
                error.what());
  }
}

/// Whatever connects without the meeting's secret is dropped.
Fd accept_node_zero(const Fd& listener, const std::string& secret, TimePoint deadline) {
  while (Clock::now() < deadline && wait_ready(listener.get(), POLLIN, deadline)) {
    Fd socket = accept_connection(listener.get());
    if (!socket) continue;
    try {
      if (same_secret(read_exactly(socket.get(), secret.size(), deadline_after(link_timeout)), secret)) {
        return socket;
      }
    } catch (const Error&) {
      continue;  // a stranger that left or said nothing
    }
  }
  throw_error(ErrorCode::timeout, "node 0 did not connect to this node's address, {} port {}",
              local_address(listener.get()), local_port(listener.get()));
}

}  // namespace

Nodes::Nodes(const JobSpec& spec, const Config& config)
    : spec_(spec), store_port_(spec.master_port), world_size_(spec.ranks) {
  if (spec.node_rank == 0) {
    using Scope = StoreServerOptions::Scope;
    const bool local = spec.nodes == 1 || is_loopback(spec.master_address);
    store_ = std::make_unique<StoreServer>(
        StoreServerOptions{.scope = local ? Scope::loopback : Scope::all_interfaces,
                           .port = spec.master_port,
                           .token = config.token,
                           .guarded_prefix = meeting_key,
                           .waits_for_rivals = true});
    store_port_ = store_->port();
    if (!local && config.token.empty() && spec.notify) {
      spec.notify(fmt::format("COLLECTIVES_TOKEN is not set, so whoever reaches port {} can join this job",
                              store_port_));
    }
  }
  if (spec.nodes > 1) meet(config);
}

Nodes::~Nodes() = default;

void Nodes::meet(const Config& config) {
  TimePoint deadline = deadline_after(config.timeout);
  const std::string host = is_loopback(spec_.master_address) ? "localhost" : spec_.master_address;
  client_ =
      std::make_unique<StoreClient>(StoreAddress{.host = host, .port = store_port_}, config.token, deadline);
  Introduction own{.ranks = spec_.ranks, .keep_going = spec_.keep_going ? 1 : 0, .host = host_name()};
  Fd listener;
  if (spec_.node_rank != 0) {
    own.address = client_->own_address();
    listener = listen_tcp(own.address, 0);
    own.port = local_port(listener.get());
  }
  const Meeting meeting = meet_in(*client_, spec_, own, deadline);

  std::vector<Introduction> all;
  std::vector<std::string> names;
  world_size_ = 0;
  for (int node = 0; node < spec_.nodes; ++node) {
    const Introduction& other = all.emplace_back(Introduction::unpack(meeting.payloads.at(all.size())));
    if (other.keep_going != own.keep_going) {
      throw_invalid("nodes {} and {} differ on --keep-going; give it on every node or on none",
                    spec_.node_rank, node);
    }
    if (node == spec_.node_rank) first_rank_ = world_size_;
    std::vector<int> ranks(static_cast<std::size_t>(other.ranks));
    std::iota(ranks.begin(), ranks.end(), world_size_);
    names.push_back(fmt::format("node {} ({} on {})", node, format_ranks(ranks), other.host));
    world_size_ += other.ranks;
  }

  deadline = deadline_after(std::chrono::seconds(silence_seconds));
  if (listener) {
    add_link(accept_node_zero(listener, meeting.secret, deadline), names[0]);
    return;
  }
  for (std::size_t node = 1; node < all.size(); ++node) {
    try {
      Fd socket = connect_tcp(all[node].address, all[node].port, deadline);
      write_all(socket.get(), meeting.secret, deadline);
      add_link(std::move(socket), names[node]);
    } catch (const Error& error) {
      throw_error(error.code(), "cannot reach the launcher of {}: {}", names[node], error.what());
    }
  }
}

void Nodes::add_link(Fd socket, std::string name) {
  const auto set = [&](int level, int option, int value) {
    if (::setsockopt(socket.get(), level, option, &value, sizeof value) != 0) throw_errno("set up keepalive");
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, silence_seconds * 1000);
  links_.push_back({.socket = std::move(socket), .name = std::move(name)});
}

void Nodes::add_waits(std::vector<pollfd>& waits) const {
  for (const Link& link : links_) waits.push_back({link.socket.get(), POLLIN, 0});
}

void Nodes::send(Message kind) {
  const JobFailure cause = (spec_.keep_going ? last_loss_ : failure_).value_or(JobFailure{});
  const std::string frame = encode(encode(kind, any_succeeded_ ? 1 : 0, cause.text, cause.rank));
  for (const Link& link : links_) {
    try {
      if (link.socket) write_all(link.socket.get(), frame, deadline_after(link_timeout));
    } catch (const Error&) {
      ::shutdown(link.socket.get(), SHUT_RDWR);  // so that receive() reports it
    }
  }
}

void Nodes::receive() {
  for (Link& link : links_) {
    if (!link.socket) continue;
    try {
      read_from(link);
    } catch (const Error&) {
      link.socket = Fd();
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
  link.inbox.append(buffer.data(), read_some(link.socket.get(), buffer));
  constexpr std::size_t header = sizeof(std::uint64_t);
  while (link.inbox.size() >= header) {
    const auto size = WireReader(link.inbox).get<std::uint64_t>();
    if (link.inbox.size() - header < size) return;
    handle(link, std::string_view(link.inbox).substr(header, size));
    link.inbox.erase(0, header + size);
  }
}

void Nodes::handle(Link& link, std::string_view message) {
  WireReader reader(message);
  const auto kind = reader.get<Message>();
  const bool any_succeeded = reader.get<int>() != 0;
  const JobFailure cause{reader.get<std::string>(), reader.get<int>()};
  if (spec_.keep_going) {
    if (any_succeeded) note_end(std::nullopt);
    if (!cause.text.empty()) note_end(cause);
  } else if (!cause.text.empty()) {
    // When two nodes fail at once, all go by the one that node 0 heard of first.
    if (spec_.node_rank == 0) {
      fail(cause);
    } else {
      failure_ = cause;
    }
  }
  if (kind == Message::finished) {
    link.finished = true;
    announce_end();
  }
}

void Nodes::fail(const JobFailure& failure) {
  if (failure_) return;
  failure_ = failure;
  if (!spec_.keep_going) send(Message::stop);
}

void Nodes::note_end(const std::optional<JobFailure>& loss) {
  any_succeeded_ = any_succeeded_ || !loss;
  last_loss_ = loss;
}

void Nodes::finish() {
  if (failure_ && spec_.keep_going) return;  // it just leaves, and the others report it as lost
  finished_ = true;
  if (spec_.node_rank != 0) send(Message::finished);
  announce_end();
}

void Nodes::announce_end() {
  if (spec_.node_rank == 0 && all_finished()) send(Message::finished);
}

bool Nodes::all_finished() const noexcept {
  return finished_ && std::ranges::all_of(links_, [](const Link& link) { return link.finished; });
}

}  // namespace collectives::detail
