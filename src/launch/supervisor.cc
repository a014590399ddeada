#include "launch/supervisor.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <fstream>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"
#include "net/address.h"

namespace collectives::detail {
namespace {

constexpr TimePoint never = TimePoint::max();
/// How much longer than its own ranks may take a failed node waits for the other nodes.
constexpr Milliseconds node_allowance = std::chrono::seconds(5);

/// By a signal. A process that a debugger holds has another letter.
bool is_stopped(int pid) {
  std::string stat;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), stat);
  const std::size_t name_end = stat.rfind(')');
  return name_end != std::string::npos && stat.substr(name_end).starts_with(") T");
}

class Supervisor {
 public:
  Supervisor(const JobSpec& spec, Reaper& reaper, Nodes& nodes, SignalFd* signals)
      : spec_(spec), reaper_(reaper), nodes_(nodes), signals_(signals) {
    for (int index = 0; index < spec.ranks; ++index) {
      result_.ranks.push_back({.rank = nodes.first_rank() + index});
      running_.push_back(nodes.first_rank() + index);
    }
  }

  JobResult run() {
    while (!running_.empty()) step();
    term_at_ = kill_at_ = timeout_at_ = never;
    nodes_.finish();
    while (!nodes_.all_finished() && Clock::now() < leave_at_) step();

    std::optional<JobFailure> failure = nodes_.failure();
    if (!failure && first_loss_ && !nodes_.any_succeeded()) {
      failure = {"no rank succeeded; " + first_loss_->text, first_loss_->rank};
    }
    if (!failure) failure = nodes_.last_loss();
    if (failure) {
      result_.failure = failure->text;
      if (failure->rank >= 0) result_.first_failed = failure->rank;
    }
    return std::move(result_);
  }

 private:
  void step() {
    std::vector<pollfd> waits{{reaper_.fd(), POLLIN, 0}};
    if (signals_ != nullptr) waits.push_back({signals_->fd(), POLLIN, 0});
    nodes_.add_waits(waits);
    const TimePoint next =
        std::min({term_at_, kill_at_, timeout_at_, running_.empty() ? leave_at_ : never,
                  deadline_after(spec_.keep_going ? Milliseconds(250) : std::chrono::hours(1))});
    if (::poll(waits.data(), waits.size(), static_cast<int>(time_left(next).count())) < 0 && errno != EINTR) {
      throw_errno("wait for the ranks");
    }

    // Causes before effects: a rank here may have failed because of a signal or of another node.
    if (signals_ != nullptr) {
      while (const auto signal = signals_->next()) on_signal(*signal);
    }
    nodes_.receive();
    while (const auto event = reaper_.next_event()) on_event(*event);
    advance();
  }

  void advance() {
    if (is_due(timeout_at_) && !running_.empty()) {
      result_.timed_out = true;
      nodes_.fail({fmt::format("{} did not finish within {}", format_ranks(running_),
                               format_duration(spec_.timeout))});
      end_ranks(SIGKILL);
    }
    if (nodes_.failure() && leave_at_ == never) {
      term_at_ = deadline_after(spec_.grace);
      // Under keep_going the other nodes do not stop, so there is nothing to wait for.
      leave_at_ =
          spec_.keep_going ? Clock::now() : deadline_after(spec_.kill_after, term_at_) + node_allowance;
    }
    if (is_due(term_at_) && !ending_) end_ranks(SIGTERM);
    if (is_due(kill_at_)) end_ranks(SIGKILL);

    const auto expendable = [this](int rank) { return may_die(rank); };
    if (needed_rank_ended_ && !ending_ && std::ranges::all_of(running_, expendable)) end_ranks(SIGKILL);
    if (spec_.keep_going && !ending_) end_if_left_behind();
  }

  /// Nobody would ever resume a stopped rank that the others have finished without.
  void end_if_left_behind() {
    const bool others_are_done =
        nodes_.any_succeeded() || std::ranges::any_of(result_.ranks, [&](const RankResult& rank) {
          return rank.end_time != TimePoint{} && spec_.nodes == 1;
        });
    const auto stopped = [this](int rank) { return is_stopped(result_of(rank).pid); };
    if (running_.empty() || !others_are_done || !std::ranges::all_of(running_, stopped)) {
      abandon_at_ = never;
      return;
    }
    abandon_at_ = std::min(abandon_at_, deadline_after(spec_.kill_after));
    if (!is_due(abandon_at_)) return;
    const std::string text =
        fmt::format("{} stayed stopped after the others had ended", format_ranks(running_));
    if (!first_loss_) first_loss_ = {text, running_.front()};
    if (spec_.notify) spec_.notify(text + "; sending SIGKILL");
    end_ranks(SIGKILL);
  }

  RankResult& result_of(int rank) {
    return result_.ranks[static_cast<std::size_t>(rank - nodes_.first_rank())];
  }

  /// True once for each deadline.
  static bool is_due(TimePoint& deadline) {
    if (Clock::now() < deadline) return false;
    deadline = never;
    return true;
  }

  bool may_die(int rank) const { return std::ranges::count(spec_.may_die, rank) > 0; }

  void end_ranks(int signal) {
    for (const int rank : running_) result_of(rank).ended_by_launcher = true;
    reaper_.signal_all(signal);
    if (signal != SIGKILL) reaper_.signal_all(SIGCONT);  // a stopped rank could not act on the signal
    if (!std::exchange(ending_, true)) kill_at_ = deadline_after(spec_.kill_after);
  }

  void on_signal(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      reaper_.signal_all(signal);
    } else if (signal == SIGTSTP) {
      reaper_.signal_all(SIGSTOP);
      (void)std::raise(SIGSTOP);
      reaper_.signal_all(SIGCONT);
    } else {
      const std::string where = spec_.nodes > 1 ? fmt::format(" on node {}", spec_.node_rank) : "";
      nodes_.fail({fmt::format("stopped by {}{}", signal_name(signal), where)});
      const bool second_interrupt = signal == SIGINT && std::exchange(interrupted_, true);
      end_ranks(second_interrupt ? SIGKILL : signal);
      if (running_.empty() || second_interrupt) leave_at_ = Clock::now();
    }
  }

  void on_event(const ProcessEvent& event) {
    RankResult& rank = result_.ranks.at(event.index);
    switch (event.kind) {
      case ProcessEvent::Kind::started:
        rank.pid = event.value;
        break;
      case ProcessEvent::Kind::cannot_start: {
        const std::string text = fmt::format("cannot execute {}: {}", quote(spec_.command.front()),
                                             std::generic_category().message(event.value));
        nodes_.fail({fmt::format("node {} {}", spec_.node_rank, text)});
        throw Error(ErrorCode::unavailable, text);
      }
      case ProcessEvent::Kind::ended:
        on_end(rank, event.value);
        break;
    }
  }

  void on_end(RankResult& rank, int wait_status) {
    rank.exit_status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
    rank.signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    rank.end_time = Clock::now();
    std::erase(running_, rank.rank);
    if (rank.succeeded()) nodes_.note_end(std::nullopt);
    if (may_die(rank.rank)) return;
    needed_rank_ended_ = true;
    if (rank.succeeded() || rank.ended_by_launcher) return;

    const std::string who = fmt::format("rank {} (pid {} on {})", rank.rank, rank.pid, host_name());
    const JobFailure failure{fmt::format("{} failed first: it {}", who, describe_end(rank)), rank.rank};
    if (!spec_.keep_going) {
      nodes_.fail(failure);
      return;
    }
    if (!first_loss_) first_loss_ = failure;
    nodes_.note_end(
        JobFailure{fmt::format("{} {}, and no rank went on after it", who, describe_end(rank)), rank.rank});
    if (spec_.notify) spec_.notify(fmt::format("{} {}; the other ranks go on", who, describe_end(rank)));
  }

  const JobSpec& spec_;
  Reaper& reaper_;
  Nodes& nodes_;
  SignalFd* signals_;
  JobResult result_;
  std::vector<int> running_;              // world ranks
  std::optional<JobFailure> first_loss_;  // under keep_going
  bool needed_rank_ended_ = false;
  bool ending_ = false;
  bool interrupted_ = false;
  TimePoint timeout_at_ = deadline_after(spec_.timeout);
  TimePoint term_at_ = never;
  TimePoint kill_at_ = never;
  TimePoint abandon_at_ = never;
  TimePoint leave_at_ = never;  // when to stop waiting for the other nodes
};

}  // namespace

JobResult supervise(const JobSpec& spec, Reaper& reaper, Nodes& nodes, SignalFd* signals) {
  return Supervisor(spec, reaper, nodes, signals).run();
}

}  // namespace collectives::detail
