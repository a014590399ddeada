#include "bootstrap/join.h"

#include <algorithm>
#include <functional>
#include <future>

#include "base/text.h"
#include "base/thread.h"
#include "bootstrap/directory.h"
#include "bootstrap/newcomer.h"
#include "bootstrap/published_store.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/torch_store.h"
#include "net/retry.h"
#include "net/tls.h"

namespace collectives::detail {
namespace {

constexpr std::string_view how_to_join =
    "To join a running job, set COLLECTIVES_JOIN=1 or use `collectives run --join`; its ranks admit "
    "newcomers in "
    "repair() and grow().";

/// Tells the user of a rank that waits to start a job which is running already. It may yet be the job's next
/// program, or the members may call repair(), so the rank waits on.
class RunningJobWarning {
 public:
  RunningJobWarning(Directory directory, const Job& job)
      : thread_(start_thread(
            "coll-join", [&job, directory = std::move(directory), done = done_.get_future().share()] {
              if (done.wait_for(std::chrono::seconds(2)) == std::future_status::ready) return;
              if (probe(directory, job.self.network) != Pulse::running) return;
              job.logger().write(LogLevel::warn, fmt::format("the job at {} is already running. {}",
                                                             to_string(job.home), how_to_join));
            })) {}
  RunningJobWarning(const RunningJobWarning&) = delete;
  RunningJobWarning& operator=(const RunningJobWarning&) = delete;
  ~RunningJobWarning() {
    done_.set_value();
    finish_thread(thread_);
  }

 private:
  std::promise<void> done_;
  std::thread thread_;
};

/// One rank's attempt to join one world.
class Joiner {
 public:
  /// `outer` is the caller's store, if there is one.
  Joiner(LaunchInfo launch, const JoinOptions& options, Store* outer)
      : job_(std::make_shared<Job>(std::move(launch), options, outer != nullptr)),
        launch_(job_->launch),
        options_(options),
        outer_(outer),
        deadline_(deadline_after(options.config.timeout)) {}

  Admission join() const {
    if (!options_.config.join.empty()) return await_invitation(job_, where_to_apply());
    if (launch_.size == 1) return met({{job_->self}, random_hex(16), 1}, {});
    try {
      const StoreAccess access{.secret = job_->secret(), .deadline = deadline_, .logger = job_->logger()};
      if (!is_published()) return join_found([&] { return find_store(launch_, access); });
      return with_published([&](PublishedStore& store) { return join_published(store, access); });
    } catch (const Error& error) {
      if (error.what() != place_is_vacant) throw explain(error);
    }
    return await_invitation(job_, {job_->home});
  }

 private:
  bool is_published() const { return outer_ != nullptr || launch_.store_host == StoreHost::torchrun; }

  /// Such ranks reach their store over loopback, even where a sandbox gives each another boot id.
  std::string network() const { return launch_.one_host ? "one-host" : job_->self.network; }

  template <class Use>
  std::invoke_result_t<Use, PublishedStore&> with_published(const Use& use) const {
    std::optional<TorchStore> torch;
    if (outer_ == nullptr) torch.emplace(launch_.store.host, launch_.store.port, deadline_);
    // A framework that passes its store has usually found that at MASTER_ADDR.
    PublishedStore store(
        torch ? *torch : *outer_, job_->interfaces,
        {.world_name = options_.name,
         .network = network(),
         .outer_host = torch ? torch->server_address() : environment_variable("MASTER_ADDR").value_or("")});
    return use(store);
  }

  std::vector<StoreAddress> where_to_apply() const {
    const std::string& given = options_.config.join;
    if (given != "1") return parse_store_addresses("an address in COLLECTIVES_JOIN", given);
    if (is_published())
      return with_published([&](PublishedStore& store) { return store.addresses(deadline_); });
    if (job_->has_port()) return {job_->home};
    throw_invalid(
        "COLLECTIVES_JOIN is 1, but nothing says where the job is. Set it to the job's HOST:PORT, or set "
        "MASTER_ADDR and MASTER_PORT.");
  }

  Admission join_published(PublishedStore& store, const StoreAccess& access) const {
    try {
      return join_found([&] { return store.find(launch_, access); });
    } catch (const Error& error) {
      // Two that claim rank 0 each wait at a store of their own, and only the key shows it.
      if (error.code() != ErrorCode::timeout || !store.overwritten()) throw;
      throw Error(ErrorCode::contract_violation,
                  fmt::format("another process claims rank 0, besides pid {} on {}", job_->self.pid,
                              job_->self.host_name),
                  {0});
    }
  }

  /// A rank can find the store of an earlier world just before it closes. It then starts again.
  Admission join_found(const std::function<StoreHandle()>& find) const {
    for (const Retry retry(deadline_);;) {
      job_->store = {};
      job_->store = find();
      try {
        return rendezvous_at(*job_->store.client);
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

  Admission rendezvous_at(StoreClient& store) const {
    if (job_->store.server || is_published()) job_->home = store.address();
    job_->facts.first_store = store.instance();
    job_->enter(store);
    Identity self = job_->self;
    self.network = network();
    Listeners listeners(self, !launch_.one_host);

    std::optional<RunningJobWarning> warning;
    if (auto earlier = read_directory(store, options_.name, deadline_))
      warning.emplace(std::move(*earlier), *job_);
    Rendezvous all =
        store.rendezvous(job_->facts.join_key, launch_.rank, launch_.size, encode_identity(self), deadline_);
    warning.reset();
    Membership membership{.identities = {}, .secret = std::move(all.secret), .next_world_rank = launch_.size};
    for (const std::string& payload : all.payloads) membership.identities.push_back(decode_identity(payload));
    Admission admission = met(std::move(membership), std::move(listeners));
    if (launch_.rank == 0) write_directory(store, options_.name, directory_of(admission), deadline_);
    return admission;
  }

  Admission met(Membership membership, Listeners listeners) const {
    // The id is seen in file names.
    job_->facts.id = WireReader(encode(derive_key(membership.secret, "job id"))).get<std::uint64_t>();
    return admit(job_, std::move(membership), launch_.rank, std::move(listeners));
  }

  Error explain(const Error& error) const {
    std::string message =
        fmt::format("init() failed on rank {} of {}{}: {}", launch_.rank, launch_.size,
                    options_.name.empty() ? "" : " in " + quote(options_.name), error.what());
    if (error.code() == ErrorCode::timeout) {
      message += fmt::format(
          "\nCheck that every rank starts and calls init(), or raise the timeout of {} "
          "(COLLECTIVES_TIMEOUT). If this rank was started again, the job may be running without it. {}",
          format_duration(options_.config.timeout), how_to_join);
    }
    return {error.code(), message, error.culprits()};
  }

  std::shared_ptr<Job> job_;
  const LaunchInfo& launch_;
  const JoinOptions& options_;
  Store* outer_;
  TimePoint deadline_;
};

}  // namespace

Admission join_from_environment(const JoinOptions& options) {
  return join_launch(options.config.join.empty() ? read_launch() : read_newcomers_launch(), options);
}

Admission join_at(int rank, int size, std::string_view address, const JoinOptions& options) {
  return join_launch(launch_at(rank, size, address), options);
}

Admission join_through(int rank, int size, Store& store, const JoinOptions& options) {
  check_rank(rank, size);
  return Joiner({.rank = rank, .size = size}, options, &store).join();
}

Admission join_launch(const LaunchInfo& launch, const JoinOptions& options) {
  return Joiner(launch, options, nullptr).join();
}

}  // namespace collectives::detail
