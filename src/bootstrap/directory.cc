#include "bootstrap/directory.h"

#include <collectives/types.h>
#include <poll.h>

#include <random>

#include "net/connection.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

constexpr std::size_t most_listed_members = 64;

std::string directory_key(std::string_view world_name) { return fmt::format("job/{}", world_name); }

Pulse probe_port(const std::string& address, std::uint16_t port, const TlsKey& key) {
  const TimePoint deadline = deadline_after(Milliseconds(250));
  auto [socket, error_number] = start_connecting(address, port);
  if (error_number == 0)
    error_number = wait_ready(socket.get(), POLLOUT, deadline) ? connecting_error(socket.get()) : ETIMEDOUT;
  if (error_number != 0) return error_number == ECONNREFUSED ? Pulse::ended : Pulse::silent;
  try {
    Connection connection(std::move(socket), key, Connection::Role::client);
    shake_hands(connection, deadline);
    return Pulse::running;
  } catch (const Error& error) {
    // Any other answer comes from whatever has taken over the port.
    return error.code() == ErrorCode::timeout || error.code() == ErrorCode::peer_lost ? Pulse::silent
                                                                                      : Pulse::ended;
  }
}

/// A later address, such as docker0's, may lead to another machine, so only the first can show an end.
Pulse probe_member(const Directory::Entry& member, const TlsKey& key) {
  const Pulse first = probe_port(member.addresses.at(0), member.port, key);
  const auto runs = [&](const std::string& other) {
    return probe_port(other, member.port, key) == Pulse::running;
  };
  return first != Pulse::running && std::any_of(member.addresses.begin() + 1, member.addresses.end(), runs)
             ? Pulse::running
             : first;
}

}  // namespace

Directory directory_of(const Admission& world) {
  Directory directory{world.job->facts,
                      world.secret,
                      world.generation,
                      world.is_one_network ? world.job->self.network : "",
                      {}};
  const std::size_t count = world.tcp_listener ? std::min(world.members.size(), most_listed_members) : 0;
  for (std::size_t index = 0; index < count; ++index) {
    const Member& member = world.members[index * world.members.size() / count];
    directory.members.push_back({member.addresses, member.port});
  }
  return directory;
}

void write_directory(StoreClient& store, std::string_view world_name, const Directory& directory,
                     TimePoint deadline) {
  WireWriter writer;
  writer.put(version());
  directory.facts.write(writer);
  writer.put(directory.secret).put(directory.generation).put(directory.network);
  for (const auto& [addresses, port] : directory.members) writer.put(addresses).put(port);
  store.set(directory_key(world_name), writer.take(), deadline);
}

std::optional<Directory> read_directory(StoreClient& store, std::string_view world_name, TimePoint deadline) {
  const std::optional<std::string> bytes = store.peek(directory_key(world_name), deadline);
  if (!bytes) return std::nullopt;
  WireReader reader(*bytes);
  Directory directory;
  if (const auto writer = reader.get<std::string>(); writer != version()) {
    directory.facts.terms = "version " + writer;
    return directory;
  }
  directory = {
      JobFacts::read(reader), reader.get<std::string>(), reader.get<int>(), reader.get<std::string>(), {}};
  while (!reader.done())
    directory.members.push_back({reader.get<std::vector<std::string>>(), reader.get<std::uint16_t>()});
  return directory;
}

Pulse probe(const Directory& directory, std::string_view network) {
  if (directory.members.empty() || (!directory.network.empty() && directory.network != network))
    return Pulse::out_of_reach;
  const TlsKey key(directory.secret);
  const TimePoint deadline = deadline_after(Milliseconds(500));
  // A stopped member costs time, so each probe starts with another.
  const std::size_t first = std::random_device()();
  Pulse pulse = Pulse::ended;
  for (std::size_t index = 0; index < directory.members.size(); ++index) {
    if (pulse == Pulse::silent && Clock::now() >= deadline) break;
    const Pulse found = probe_member(directory.members[(first + index) % directory.members.size()], key);
    if (found == Pulse::running) return found;
    if (found == Pulse::silent) pulse = found;
  }
  return pulse;
}

}  // namespace collectives::detail
