#include "bootstrap/newcomer.h"

#include "base/text.h"
#include "bootstrap/application.h"
#include "bootstrap/directory.h"
#include "bootstrap/launcher_notice.h"
#include "net/retry.h"

namespace collectives::detail {
namespace {

/// A store soon stops listing a newcomer that is stopped, and the newcomer soon notices a store that is.
constexpr Milliseconds renewal_period = std::chrono::seconds(1);
/// A host that is cut off must not keep a newcomer from the others for long, but a busy one needs time.
constexpr Milliseconds shortest_knock{300};
constexpr Milliseconds longest_knock = std::chrono::seconds(5);
/// The members post a new directory just after they have stopped listening where the last one says.
constexpr Milliseconds directory_delay = std::chrono::seconds(2);

class Applicant {
 public:
  explicit Applicant(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  Admission wait() {
    while (true) {
      if (!store_) find_a_store();
      if (store_) {
        try {
          if (std::optional<Admission> admission = apply()) return std::move(*admission);
          look_next_door();
        } catch (const Error& error) {
          if (error.code() != ErrorCode::unavailable && error.code() != ErrorCode::timeout) throw;
          problem_ = error.what();
          leave_store();
          retry_.pause();
        }
      }
      look_for_life();
    }
  }

 private:
  void find_a_store() {
    for (std::size_t tried = 0; tried < job_->doors.size(); ++tried) {
      door_ = std::exchange(is_first_knock_, false) ? 0 : (door_ + 1) % job_->doors.size();
      try {
        store_ = StoreClient::connect_once(job_->doors[door_], job_->secret(), deadline_after(knock_));
        return;
      } catch (const Error& error) {
        if (door_ != 0) continue;
        // Once the job has been found, a store that refuses this process is another job's.
        if (error.code() != ErrorCode::unavailable && job_->facts.id == 0) throw;
        problem_ = error.what();
      }
    }
    knock_ = std::min(2 * knock_, longest_knock);
    if (!host_store()) retry_.pause();
  }

  /// This store may be in a process that the job has left behind, so the newcomer goes where members are
  /// looking.
  void look_next_door() {
    const std::string prefix = applications_for(*job_);
    if (job_->doors.size() == 1 || store_->is_watched(prefix, Clock::now())) return;
    const std::size_t door = (door_ + 1 + glances_++ % (job_->doors.size() - 1)) % job_->doors.size();
    try {
      auto other =
          StoreClient::connect_once(job_->doors[door], job_->secret(), deadline_after(shortest_knock));
      if (other->instance() == store_->instance()) return;
      const std::optional<Directory> posted = read_directory(*other, job_->options.name, Clock::now());
      if (!posted || is_another_jobs(*posted)) return;
      const bool knows_more = !directory_ || posted->generation > directory_->generation;
      if (!knows_more && !other->is_watched(prefix, Clock::now())) return;
      leave_store();
      store_ = std::move(other);
      door_ = door;
    } catch (const Error&) {
      return;  // most hosts have no store until the members first look for newcomers
    }
  }

  bool is_another_jobs(const Directory& posted) const {
    return job_->facts.id != 0 && posted.facts.id != job_->facts.id;
  }

  /// A store that lay in rank 0 has gone with it. The members look for it at the same address.
  bool host_store() {
    const bool was_rank_zeros = job_->launch.rank == 0 && job_->launch.store_host == StoreHost::rank_zero;
    if (!was_rank_zeros || job_->store.server || !job_->self.launcher_socket.empty()) return false;
    job_->store.server = start_unless_taken({.scope = tcp_scope(job_->launch.one_host),
                                             .port = job_->home.port,
                                             .secret = job_->secret(),
                                             .logger = job_->logger()});
    if (job_->store.server) add_door("localhost");
    return job_->store.server != nullptr;
  }

  void leave_store() {
    store_.reset();
    key_.clear();
    knock_ = shortest_knock;
  }

  std::optional<Admission> apply() {
    if (auto posted = read_directory(*store_, job_->options.name, Clock::now())) learn(std::move(*posted));
    if (key_.empty()) {
      job_->logger().write(LogLevel::info,
                           fmt::format("waiting at {} to be admitted", to_string(store_->address())));
      job_->enter(*store_);
      self_ = job_->self;
      listeners_ = Listeners(self_, true);
      key_ =
          applications_for(*job_) +
          Application{job_->invitations, to_wall_time(job_->waiting_since), job_->launch.rank, self_}.pack();
    }
    const std::optional<std::string> bytes = store_->get(key_, deadline_after(renewal_period));
    retry_ = Retry(TimePoint::max());
    if (!bytes) return std::nullopt;
    store_->erase(key_, Clock::now());
    if (auto posted = read_directory(*store_, job_->options.name, Clock::now())) learn(std::move(*posted));
    Invitation invitation = Invitation::unpack(*bytes);
    const std::vector<Identity>& identities = invitation.membership.identities;
    const auto rank =
        std::ranges::find(identities, self_.local_socket, &Identity::local_socket) - identities.begin();
    if (rank == std::ssize(identities))
      throw_error(ErrorCode::system, "the invitation is for another process");
    ++job_->invitations;
    job_->facts = std::move(invitation.facts);
    Admission admission =
        admit(job_, std::move(invitation.membership), static_cast<int>(rank), std::move(listeners_));
    admission.welcome = std::move(invitation.welcome);
    return admission;
  }

  void learn(Directory posted) {
    if (is_another_jobs(posted))
      throw_error(ErrorCode::unavailable, "the store at {} belongs to another job",
                  to_string(store_->address()));
    if (posted.facts.terms != job_->facts.terms) {
      throw_error(
          ErrorCode::contract_violation,
          "a newcomer needs the job's version of the library, and its backends and encryption\n  the job: "
          "{}\n  this process: {}",
          posted.facts.terms, job_->facts.terms);
    }
    if (directory_ && directory_->generation >= posted.generation) return;
    job_->facts = posted.facts;
    for (const Directory::Entry& member : posted.members) {
      if (posted.network.empty() || posted.network == job_->self.network) add_door(member.addresses.front());
    }
    directory_ = std::move(posted);
    ended_since_.reset();
  }

  void add_door(const std::string& host) {
    const std::string name = is_loopback(host) ? "localhost" : host;
    if (std::ranges::count(job_->doors, name, &StoreAddress::host) == 0)
      job_->doors.push_back({name, job_->home.port});
  }

  void look_for_life() {
    if (Clock::now() < next_look_) return;
    next_look_ = deadline_after(renewal_period / 2);
    Pulse pulse = directory_ ? probe(*directory_, job_->self.network) : Pulse::silent;
    if (pulse == Pulse::out_of_reach) pulse = store_ ? Pulse::running : Pulse::ended;
    if (pulse == Pulse::running) last_sign_ = Clock::now();
    if (pulse != Pulse::ended) {
      ended_since_.reset();
    } else if (!ended_since_) {
      ended_since_ = Clock::now();
    } else if (Clock::now() >= *ended_since_ + directory_delay) {
      tell_launcher(job_->self.launcher_socket, {Notice::Kind::not_needed});
      throw_error(ErrorCode::unavailable, "the job has ended without needing this process");
    }
    // Another store may have a later directory.
    if (pulse == Pulse::ended && store_ && job_->doors.size() > 1) leave_store();

    const Milliseconds timeout = job_->options.config.timeout;
    if (Clock::now() < deadline_after(timeout, last_sign_)) return;
    throw_error(ErrorCode::timeout, "there has been no sign of the job for {} (COLLECTIVES_TIMEOUT): {}",
                format_duration(timeout),
                !store_ ? problem_
                : directory_
                    ? "none of its ranks answers"
                    : fmt::format("the store knows of no world called {}", quote(job_->options.name)));
  }

  std::shared_ptr<Job> job_;
  std::unique_ptr<StoreClient> store_;
  std::size_t door_ = 0;
  std::size_t glances_ = 0;
  bool is_first_knock_ = true;
  Milliseconds knock_ = shortest_knock;
  Retry retry_{TimePoint::max()};
  std::string problem_;

  Identity self_;
  Listeners listeners_;
  std::string key_;

  std::optional<Directory> directory_;
  TimePoint last_sign_ = Clock::now();
  TimePoint next_look_{};
  std::optional<TimePoint> ended_since_;
};

}  // namespace

Admission await_invitation(const std::shared_ptr<Job>& job, std::vector<StoreAddress> addresses) {
  job->home = addresses.front();
  job->doors = std::move(addresses);
  job->waiting_since = Clock::now();
  job->facts.id = job_id_in(job->self.launcher_socket);
  return await_another_invitation(job);
}

Admission await_another_invitation(const std::shared_ptr<Job>& job) {
  job->self.world_rank = -1;
  try {
    return Applicant(job).wait();
  } catch (const Error& error) {
    tell_launcher(job->self.launcher_socket, {Notice::Kind::gave_up});
    throw_error(error.code(), "init() did not join the job at {}: {}", to_string(job->home), error.what());
  }
}

}  // namespace collectives::detail
