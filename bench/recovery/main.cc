// Kills one rank after another, and measures how soon the job is training again, and what a rank and the
// launcher hold.
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>

#include "base/thread.h"
#include "launch/launch.h"
#include "launch/program.h"
#include "net/address.h"
#include "net/socket.h"

namespace collectives::bench {
namespace {

using detail::Clock;

constexpr std::string_view usage = R"(Usage: recovery_bench [options]
  --ranks N         how many ranks the job has (default 8)
  --per-host N      how many of them count as one host (default all)
  --mib N           each rank's state (default 64)
  --replacements N  how many ranks are killed, one at a time (default 20)
  --spare           have a newcomer waiting before each kill
)";

struct Options {
  int ranks = 8;
  int per_host = detail::most_local_ranks;
  std::size_t mib = 64;
  int replacements = 20;
  bool has_spare = false;
  /// Set in the ranks.
  int launcher = 0;
};

struct Holdings {
  explicit Holdings(int pid) {
    const auto count = [pid](const char* kind) {
      return std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/{}", pid, kind)), {});
    };
    descriptors = count("fd");
    threads = count("task");
    std::ifstream(fmt::format("/proc/{}/statm", pid)) >> resident_kib >> resident_kib;
    resident_kib *= ::sysconf(_SC_PAGESIZE) / 1024;
  }
  std::string text() const {
    return fmt::format("{} descriptors, {} threads, {} KiB resident", descriptors, threads, resident_kib);
  }

  std::ptrdiff_t descriptors = 0;
  std::ptrdiff_t threads = 0;
  long resident_kib = 0;
};

/// Rank 0 is never killed, and keeps the figures.
class Trainer {
 public:
  explicit Trainer(const Options& options) : options_(options) {}

  bool run() {
    while (true) {
      try {
        return train();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::peer_lost) throw;
        group_ = group_.repair();
        repaired_at_ = Clock::now();
      }
    }
  }

 private:
  bool train() {
    const int replaced = std::ranges::max(group_.ranks()) + 1 - group_.size();
    if (const auto restored = checkpoints_.restore(group_)) {
      restored->own.copy_to("state", state_);
    } else {
      std::iota(state_.begin(), state_.end(), std::uint64_t(group_.rank()) << 40U);
    }
    const Clock::time_point restored_at = Clock::now();
    group_.all_reduce(gradient_);
    if (replaced > 0) {
      for (const auto& [times, end] :
           {std::pair(&repairs_, repaired_at_), {&restores_, restored_at}, {&steps_, Clock::now()}})
        times->push_back(std::chrono::duration<double, std::milli>(end - killed_at_).count());
    }
    for (std::size_t at = 0; at < state_.size(); ++at) {
      if (state_[at] != (std::uint64_t(group_.rank()) << 40U) + at)
        throw std::runtime_error("the state is wrong");
    }
    checkpoints_.save(replaced, {{"state", state_}});
    // The spare that was started for the last kill needs a moment to get in line.
    if (options_.has_spare) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    if (group_.is_first_rank() && replaced > 0) note_holdings(replaced);
    if (replaced == options_.replacements) return !group_.is_first_rank() || print();

    group_.barrier();
    std::array moment{(Clock::now() + std::chrono::milliseconds(5)).time_since_epoch().count()};
    group_.broadcast(moment, 0);
    killed_at_ = Clock::time_point(Clock::duration(moment[0]));
    if (group_.rank() == 1 + replaced % (group_.size() - 1)) {
      std::this_thread::sleep_until(killed_at_);
      (void)std::raise(SIGKILL);
    }
    while (true) group_.all_reduce(gradient_);
  }

  /// A thread or a connection that is on its way out comes and goes, so each tenth of the run gives the least
  /// of those.
  void note_holdings(int replaced) {
    const auto tenth = static_cast<std::size_t>((replaced - 1) * 10 / options_.replacements);
    const Holdings now(::getpid());
    if (tenth >= least_.size()) least_.push_back(now);
    least_.back().descriptors = std::min(least_.back().descriptors, now.descriptors);
    least_.back().threads = std::min(least_.back().threads, now.threads);
    least_.back().resident_kib = now.resident_kib;
    if (replaced != options_.replacements && replaced != (options_.replacements + 9) / 10) return;
    // The thread that a busy machine makes a group start for its transfers ends once it has been idle.
    std::this_thread::sleep_for(2 * detail::idle_thread_lifetime);
    least_.back().threads = std::min(least_.back().threads, Holdings(::getpid()).threads);
    fmt::print("after {} replacements\n  rank 0: {}, {} KiB on the heap\n  launcher: {}\n", replaced,
               least_.back().text(), ::mallinfo2().uordblks / 1024, Holdings(options_.launcher).text());
  }

  bool print() {
    fmt::print("{} ranks of {} MiB on {}, {} a spare\n{:<26}{:>10}{:>10}\n", group_.size(), options_.mib,
               group_.cpu_group().backend_name(), options_.has_spare ? "with" : "without",
               "from SIGKILL until", "median ms", "worst ms");
    for (const auto& [name, times] : {std::pair("repair() returns", &repairs_),
                                      {"the state is back", &restores_},
                                      {"the next step has ended", &steps_}}) {
      std::ranges::sort(*times);
      fmt::print("{:<26}{:>10.0f}{:>10.0f}\n", name, times->at(times->size() / 2), times->back());
    }
    // A spare changes which ranks share a host, and so how many connections each has.
    if (options_.has_spare) return true;
    const bool is_flat = least_.back().descriptors <= least_.front().descriptors &&
                         least_.back().threads <= least_.front().threads;
    fmt::print("descriptors and threads {}\n", is_flat ? "stay flat" : "GROW");
    return is_flat;
  }

  const Options& options_;
  // A spare has its memory ready too.
  std::vector<std::uint64_t> state_ =
      std::vector<std::uint64_t>((options_.mib << 20U) / sizeof(std::uint64_t));
  std::vector<float> gradient_ = std::vector<float>(1 << 16);
  GroupCoordinator group_ = init({.device = Device::cpu()});
  checkpoint::Checkpointer checkpoints_{group_};
  Clock::time_point killed_at_;
  Clock::time_point repaired_at_;
  std::vector<double> repairs_, restores_, steps_;
  std::vector<Holdings> least_;
};

bool run(detail::Flags& flags) {
  Options options;
  while (flags.next()) {
    if (flags.is("--ranks")) {
      options.ranks = static_cast<int>(flags.number(2, detail::most_local_ranks));
    } else if (flags.is("--per-host")) {
      options.per_host = static_cast<int>(flags.number(1, detail::most_local_ranks));
    } else if (flags.is("--mib")) {
      options.mib = static_cast<std::size_t>(flags.number(1, 1 << 20));
    } else if (flags.is("--replacements")) {
      options.replacements = static_cast<int>(flags.number(1, 1'000'000));
    } else if (flags.is("--spare")) {
      options.has_spare = true;
    } else if (flags.is("--as-rank-of")) {
      options.launcher = static_cast<int>(flags.number(1, INT32_MAX));
    } else {
      flags.refuse();
    }
  }
  if (options.launcher != 0) return Trainer(options).run();

  const std::string token = detail::random_hex(16);
  ::setenv("COLLECTIVES_TOKEN", token.c_str(), 1);
  detail::JobSpec job{
      .command = {detail::this_program(), "--as-rank-of", std::to_string(::getpid())},
      .ranks = options.ranks,
      .master_port = detail::local_port(detail::listen_tcp(detail::loopback_address, 0).get()),
      .environment =
          [&](int rank) {
            return detail::EnvironmentChanges{
                {"COLLECTIVES_HOST_ID", std::to_string(rank / options.per_host)}};
          },
      .keep_going = true,
      .max_replacements = options.replacements};
  job.command.insert(job.command.end(), flags.words().begin(), flags.words().end());
  // After the first kill, each replacement is the spare for the next.
  detail::JobSpec spare = job;
  spare.ranks = 1;
  spare.join = detail::format_endpoint(detail::loopback_address, job.master_port);
  [[maybe_unused]] const auto first_spare =
      std::async(options.has_spare ? std::launch::async : std::launch::deferred, detail::run_job, spare);
  const detail::JobResult result = detail::run_job(job);
  if (!result.succeeded()) throw std::runtime_error(result.failure);
  return true;
}

}  // namespace
}  // namespace collectives::bench

int main(int argc, char** argv) {
  using namespace collectives;
  return detail::run_program("recovery_bench", bench::usage, argc, argv, bench::run);
}
