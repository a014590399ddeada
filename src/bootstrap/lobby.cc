#include "bootstrap/lobby.h"

#include <condition_variable>
#include <mutex>

#include "base/thread.h"
#include "bootstrap/application.h"
#include "bootstrap/directory.h"

namespace collectives::detail {

/// The way to the store at one address.
class Lobby::Door {
 public:
  struct Visit {
    Directory directory;
    std::vector<int> lost_ranks{};
  };

  /// `scope` is set if this process may start the store.
  Door(Job& job, StoreAddress address, std::optional<StoreServerOptions::Scope> scope)
      : name_(job.options.name),
        prefix_(applications_for(job)),
        secret_(job.secret()),
        network_(job.self.network),
        logger_(job.logger()),
        address_(std::move(address)),
        scope_(scope) {}
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;
  ~Door() { finish_thread(thread_); }

  /// It follows the visit that is under way, if there is one.
  void start(Visit visit) {
    const std::lock_guard lock(mutex_);
    next_ = std::move(visit);
    if (std::exchange(is_busy_, true)) return;
    finish_thread(thread_);
    thread_ = start_thread("coll-lobby", [this] { make_visits(); });
  }

  /// A store that has failed is left in peace for a moment, since the port may be another program's.
  bool is_worth_a_visit() {
    const std::lock_guard lock(mutex_);
    return !failed_at_ || (!is_busy_ && Clock::now() >= *failed_at_ + Milliseconds(100));
  }

  std::vector<std::string> applications(TimePoint wait_until) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, wait_until, [this] { return !is_busy_ || is_slow_; });
    is_slow_ |= is_busy_;
    return is_busy_ && failed_at_ ? std::vector<std::string>() : applications_;
  }

  bool invite(const std::string& application, std::string_view invitation) {
    std::unique_lock lock(mutex_);
    if (std::erase(applications_, application) == 0) return false;
    const std::shared_ptr<StoreClient> client = client_;
    lock.unlock();
    try {
      const std::lock_guard turn(client_mutex_);
      client->set(prefix_ + application, invitation, Clock::now());
      return true;
    } catch (const Error&) {
      return false;
    }
  }

 private:
  void make_visits() {
    std::unique_lock lock(mutex_);
    while (const std::optional<Visit> visit = std::exchange(next_, {})) {
      std::shared_ptr<StoreClient> client = client_;
      lock.unlock();
      const TimePoint start = Clock::now();
      std::vector<std::string> found;
      try {
        if (!client) client = connect();
        const std::lock_guard turn(client_mutex_);
        found = look(*client, *visit);
      } catch (const Error&) {
        client.reset();
      }
      lock.lock();
      failed_at_ = client ? std::nullopt : std::optional(Clock::now());
      is_slow_ = !client && Clock::now() >= start + Milliseconds(100);
      client_ = std::move(client);
      applications_ = std::move(found);
    }
    is_busy_ = false;
    changed_.notify_all();
  }

  std::shared_ptr<StoreClient> connect() {
    if (scope_ && !server_)
      server_ =
          start_unless_taken({.scope = *scope_, .port = address_.port, .secret = secret_, .logger = logger_});
    return StoreClient::connect_once(address_, secret_, deadline_after(std::chrono::seconds(1)));
  }

  std::vector<std::string> look(StoreClient& store, const Visit& visit) const {
    const Directory& own = visit.directory;
    const std::optional<Directory> posted = read_directory(store, name_, Clock::now());
    const bool is_own = posted && posted->facts.id == own.facts.id;
    if (posted && !is_own && probe(*posted, network_) == Pulse::running)
      throw_error(ErrorCode::unavailable, "the store there belongs to another job");
    if (!is_own || posted->generation < own.generation) write_directory(store, name_, own, Clock::now());
    if (!visit.lost_ranks.empty())
      store.redirect(own.facts.join_key, own.facts.first_size, visit.lost_ranks, Clock::now());
    return store.applications(prefix_, Clock::now());
  }

  std::string name_;
  std::string prefix_;
  std::string secret_;
  std::string network_;
  Logger logger_;
  StoreAddress address_;
  std::optional<StoreServerOptions::Scope> scope_;
  std::shared_ptr<StoreServer> server_;  // the visiting thread's
  /// A client that two threads call at once opens a second connection, and keeps it.
  std::mutex client_mutex_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<StoreClient> client_;
  std::optional<Visit> next_;
  std::vector<std::string> applications_;
  std::optional<TimePoint> failed_at_;
  bool is_busy_ = false;
  /// Whether it has kept a caller waiting in vain, and not answered since.
  bool is_slow_ = false;
  std::thread thread_;
};

Lobby& Lobby::of(Job& job) {
  if (!job.lobby) job.lobby = std::make_unique<Lobby>(job);
  return *job.lobby;
}

Lobby::Lobby(Job& job) : job_(job) {}

Lobby::~Lobby() = default;

std::vector<std::string> Lobby::look(const Admission& world, const Search& search, Milliseconds limit) {
  if (!job_.has_port()) return {};
  std::vector<Door*> doors;
  const auto visit = [&](Door& door, const std::vector<int>& lost_ranks) {
    if (door.is_worth_a_visit()) door.start({directory_of(world), lost_ranks});
    doors.push_back(&door);
  };
  if (search.on_own_host) {
    const bool is_private = job_.facts.started_on_one_host != 0 && world.is_one_network;
    if (!own_) {
      own_ = std::make_unique<Door>(job_, StoreAddress{"localhost", job_.home.port}, tcp_scope(is_private));
    }
    visit(*own_, {});
  }
  if (search.at_home) {
    if (!home_) home_ = std::make_unique<Door>(job_, job_.home, std::nullopt);
    visit(*home_, search.lost_ranks);
  }
  const TimePoint deadline = deadline_after(limit);
  std::vector<std::string> all;
  for (Door* door : doors) std::ranges::move(door->applications(deadline), std::back_inserter(all));
  return all;
}

bool Lobby::invite(const std::string& application, std::string_view invitation) {
  return (own_ && own_->invite(application, invitation)) || (home_ && home_->invite(application, invitation));
}

void Lobby::announce(const Admission& world) {
  for (Door* door : {own_.get(), home_.get()}) {
    if (door != nullptr) door->start({directory_of(world)});
  }
}

}  // namespace collectives::detail
