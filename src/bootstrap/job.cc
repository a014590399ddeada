#include "bootstrap/job.h"

#include <collectives/types.h>

#include "bootstrap/lobby.h"
#include "bootstrap/secret.h"
#include "bootstrap/store/protocol.h"

namespace collectives::detail {

void JobFacts::write(WireWriter& writer) const {
  writer.put(id).put(terms).put(join_key).put(first_size).put(first_store);
  writer.put(store_is_launchers).put(started_on_one_host);
}

JobFacts JobFacts::read(WireReader& reader) {
  return {reader.get<std::uint64_t>(), reader.get<std::string>(),   reader.get<std::string>(),
          reader.get<int>(),           reader.get<std::uint64_t>(), reader.get<std::uint8_t>(),
          reader.get<std::uint8_t>()};
}

Job::Job(LaunchInfo launch_info, JoinOptions join_options, bool has_outer_store)
    : launch(std::move(launch_info)),
      options(std::move(join_options)),
      interfaces(options.config.interface_name),
      self(identify_self(options.config)),
      facts{.terms = fmt::format("version {}, {}", version(), options.settings),
            .join_key = fmt::format("{}{}/{}", join_prefix, launch.job, options.name),
            .first_size = launch.size,
            .store_is_launchers = launch.store_host == StoreHost::launcher,
            .started_on_one_host = launch.one_host},
      home(launch.store_host == StoreHost::torchrun ? StoreAddress() : launch.store),
      has_outer_store_(has_outer_store) {
  self.note = options.note;
  self.world_rank = self.original_rank = launch.rank;
  self.local_rank = launch.local_rank.value_or(-1);
  interfaces.describe(self, {}, {});
}

Job::~Job() = default;

const std::string& Job::secret() {
  if (secret_) return *secret_;
  // A newcomer that is given an address may have a launcher of its own, whose secret is not the job's.
  const bool is_sent = !options.config.join.empty() && options.config.join != "1";
  return secret_.emplace(find_secret(
      options.config, is_sent ? LaunchInfo{.store_host = StoreHost::launcher} : launch, has_outer_store_));
}

void Job::enter(const StoreClient& client) {
  interfaces.describe(self, client.own_address(), client.server_address());
  const bool is_here =
      is_loopback(client.server_address()) || client.server_address() == client.own_address();
  self.is_at_store = client.instance() == facts.first_store &&
                     (facts.store_is_launchers != 0 ? is_here : store.server != nullptr);
}

}  // namespace collectives::detail
