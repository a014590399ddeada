#include <collectives/group.h>
#include <collectives/store.h>

#include <mutex>

#include "base/errors.h"
#include "bootstrap/job.h"
#include "groups/group.h"

namespace collectives {
namespace detail {

class GroupStoreClient {
 public:
  explicit GroupStoreClient(Group& group) : timeout_(group.settings().timeout) {
    const Admission& world = group.team().plane()->world();
    Job& job = *world.job;
    prefix_ = fmt::format("group/{:x}/{:x}/", job.facts.id, group.team().id());
    instance_ = job.facts.first_store;
    if (!job.has_port() && job.home.local_socket.empty()) return;
    addresses_ = job.doors.empty() ? std::vector{job.home} : job.doors;
    secret_ = job.secret();
  }

  /// Calls `request(client, full key, deadline)`.
  template <class Request>
  auto ask(const std::string& key, const Request& request) {
    const std::shared_ptr<StoreClient> client = connected();
    try {
      return request(*client, prefix_ + key, deadline_after(timeout_));
    } catch (const Error&) {
      // A client that has once run into its deadline stays failed, though the store may only have been busy.
      const std::lock_guard lock(mutex_);
      client_.reset();
      throw;
    }
  }

 private:
  std::shared_ptr<StoreClient> connected() {
    const std::lock_guard lock(mutex_);
    std::string problem = "this process was started without a launcher";
    for (auto address = addresses_.begin(); !client_ && address != addresses_.end(); ++address) {
      try {
        auto client = StoreClient::connect_once(*address, secret_, deadline_after(timeout_));
        // Other hosts answer newcomers on the same port, each with a store of its own.
        if (instance_ == 0 || client->instance() == instance_) client_ = std::move(client);
        problem = "it has gone with its host";
      } catch (const Error& error) {
        problem = error.what();
      }
    }
    if (!client_) throw_error(ErrorCode::unavailable, "the job's store cannot be used: {}", problem);
    return client_;
  }

  Milliseconds timeout_;
  std::string prefix_;
  std::uint64_t instance_ = 0;
  std::vector<StoreAddress> addresses_;
  std::string secret_;
  std::mutex mutex_;
  std::shared_ptr<StoreClient> client_;
};

}  // namespace detail

using detail::StoreClient;
using detail::TimePoint;

GroupStore::GroupStore(const GroupCoordinator& group)
    : client_(std::make_shared<detail::GroupStoreClient>(detail::Access::cpu_group_of(group))) {}

void GroupStore::set(const std::string& key, const std::string& value) {
  client_->ask(key, [&](StoreClient& client, const std::string& name, TimePoint deadline) {
    client.set(name, value, deadline);
  });
}

std::optional<std::string> GroupStore::get(const std::string& key, std::chrono::milliseconds timeout) {
  return client_->ask(key, [&](StoreClient& client, const std::string& name, TimePoint deadline) {
    return timeout.count() > 0 ? client.get(name, detail::deadline_after(timeout))
                               : client.peek(name, deadline);
  });
}

std::optional<std::string> GroupStore::compare_and_set(const std::string& key,
                                                       const std::optional<std::string>& expected,
                                                       const std::string& value) {
  return client_->ask(key, [&](StoreClient& client, const std::string& name, TimePoint deadline) {
    return client.compare_and_set(name, expected, value, deadline);
  });
}

bool GroupStore::erase(const std::string& key) {
  return client_->ask(key, [](StoreClient& client, const std::string& name, TimePoint deadline) {
    return client.erase(name, deadline);
  });
}

}  // namespace collectives
