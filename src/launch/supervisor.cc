#include "launch/supervisor.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <fstream>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/launcher_notice.h"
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
  Supervisor(const JobSpec& spec, const RankSetup& setup, Processes& processes, Nodes& nodes,
             SignalFd* signals)
      : spec_(spec), setup_(setup), processes_(processes), nodes_(nodes), signals_(signals) {
    if (spec.max_replacements > 0 || !spec.join.empty()) notices_.emplace();
  }

  JobResult run() {
    start(nodes_.first_rank(), spec_.ranks, !spec_.join.empty());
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
  struct Running {
    std::string socket;
    /// What it has last said of itself, if anything.
    std::optional<Notice::Kind> standing{};
  };

  void start(int first_rank, int count, bool as_newcomers) {
    std::vector<ProcessSpec> batch;
    for (int rank = first_rank; rank < first_rank + count; ++rank) {
      const std::string socket = notices_ ? notices_->make_socket_variable(job_) : "";
      batch.push_back(setup_.describe(rank - nodes_.first_rank(), as_newcomers, socket));
      running_[result_.ranks.size()] = {socket};
      result_.ranks.push_back({.rank = rank, .is_newcomer = as_newcomers});
    }
    processes_.start(std::move(batch), first_rank);
  }

  void step() {
    std::vector<pollfd> waits;
    processes_.add_waits(waits);
    if (notices_) waits.push_back({notices_->fd(), POLLIN, 0});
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
    for (const std::string& process : nodes_.take_left_out()) on_notice({Notice::Kind::left_out, process});
    read_notices();
    while (const auto event = processes_.next_event()) on_event(*event);
    advance();
  }

  void read_notices() {
    while (const auto notice = notices_ ? notices_->next() : std::nullopt) {
      if (!on_notice(*notice) && notice->kind == Notice::Kind::left_out)
        nodes_.pass_on_left_out(notice->subject);
    }
  }

  /// Returns whether it is about one of this node's running processes.
  bool on_notice(const Notice& notice) {
    const auto found =
        std::ranges::find_if(running_, [&](const auto& one) { return one.second.socket == notice.subject; });
    if (found == running_.end()) return false;
    auto& [index, process] = *found;
    if (notice.kind != Notice::Kind::left_out) {
      if (process.standing) return true;
      process.standing = notice.kind;
      if (notice.kind == Notice::Kind::joined) job_ = notice.job;
    } else if (can_replace() && std::exchange(process.standing, notice.kind) != notice.kind) {
      notify(fmt::format("the job has left out {}; sending SIGKILL", describe(result_.ranks[index])));
      processes_.signal(index, SIGKILL);
    }
    return true;
  }

  bool can_replace() const {
    // The only rank of a job leaves nobody to let a newcomer in.
    return !ending_ && !nodes_.failure() && (nodes_.world_size() > 1 || !spec_.join.empty()) &&
           std::ssize(result_.ranks) - spec_.ranks < spec_.max_replacements;
  }

  /// The running processes, but for newcomers that still wait.
  std::vector<const RankResult*> members() const {
    std::vector<const RankResult*> found;
    for (const auto& [index, process] : running_) {
      const RankResult& rank = result_.ranks[index];
      if (!rank.is_newcomer || process.standing == Notice::Kind::joined ||
          process.standing == Notice::Kind::left_out)
        found.push_back(&rank);
    }
    return found;
  }

  static std::vector<int> ranks_of(const std::vector<const RankResult*>& processes) {
    std::vector<int> ranks(processes.size());
    std::ranges::transform(processes, ranks.begin(), &RankResult::rank);
    return ranks;
  }

  std::string describe(const RankResult& rank) const {
    const char* role = !spec_.join.empty() ? "newcomer" : rank.is_newcomer ? "the newcomer for rank" : "rank";
    return fmt::format("{} {} (pid {} on {})", role, rank.rank, rank.pid, host_name());
  }

  void notify(const std::string& text) const {
    if (spec_.notify) spec_.notify(text);
  }

  void advance() {
    const std::vector<const RankResult*> ranks = members();
    if (is_due(timeout_at_) && !running_.empty()) {
      result_.timed_out = true;
      nodes_.fail({fmt::format("{} did not finish within {}", format_ranks(ranks_of(ranks)),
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

    if (ending_) return;
    const auto expendable = [this](const auto& one) { return may_die(result_.ranks[one.first].rank); };
    if (needed_rank_ended_ && std::ranges::all_of(running_, expendable)) return end_ranks(SIGKILL);
    if (!spec_.keep_going) return;
    if (ranks.empty()) nodes_.report_ends();
    // After a loss, the newcomers that wait find out for themselves whether the job goes on.
    if (ranks.empty() && nodes_.any_succeeded() && !nodes_.last_loss()) return end_ranks(SIGKILL);
    end_if_left_behind(ranks);
  }

  /// Nobody would ever resume a stopped rank that the others have finished without.
  void end_if_left_behind(const std::vector<const RankResult*>& ranks) {
    const bool others_are_done =
        nodes_.any_succeeded() || (spec_.nodes == 1 && spec_.join.empty() && std::ssize(ranks) < spec_.ranks);
    if (ranks.empty() || !others_are_done || !std::ranges::all_of(ranks, is_stopped, &RankResult::pid)) {
      abandon_at_ = never;
      return;
    }
    abandon_at_ = std::min(abandon_at_, deadline_after(spec_.kill_after));
    if (!is_due(abandon_at_)) return;
    const std::string text =
        fmt::format("{} stayed stopped after the others had ended", format_ranks(ranks_of(ranks)));
    if (!first_loss_) first_loss_ = {text, ranks.front()->rank};
    notify(text + "; sending SIGKILL");
    end_ranks(SIGKILL);
  }

  /// True once for each deadline.
  static bool is_due(TimePoint& deadline) {
    if (Clock::now() < deadline) return false;
    deadline = never;
    return true;
  }

  bool may_die(int rank) const { return std::ranges::count(spec_.may_die, rank) > 0; }

  void end_ranks(int signal) {
    for (const auto& [index, process] : running_) result_.ranks[index].ended_by_launcher = true;
    processes_.signal_all(signal);
    if (signal != SIGKILL) processes_.signal_all(SIGCONT);  // a stopped rank could not act on the signal
    if (!std::exchange(ending_, true)) kill_at_ = deadline_after(spec_.kill_after);
  }

  void on_signal(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      processes_.signal_all(signal);
    } else if (signal == SIGTSTP) {
      processes_.signal_all(SIGSTOP);
      (void)std::raise(SIGSTOP);
      processes_.signal_all(SIGCONT);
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
        if (std::cmp_greater_equal(event.index, spec_.ranks)) return give_up_replacement(event.index, text);
        nodes_.fail({fmt::format("node {} {}", spec_.node_rank, text)});
        throw Error(ErrorCode::unavailable, text);
      }
      case ProcessEvent::Kind::ended:
        on_end(event.index, event.value);
        break;
    }
  }

  /// The ranks that run must not suffer for it.
  void give_up_replacement(std::size_t index, std::string_view why) {
    running_.erase(index);
    notify(fmt::format("rank {} is not replaced: {}", result_.ranks[index].rank, why));
  }

  void replace(int rank, bool as_newcomer) {
    try {
      start(rank, 1, as_newcomer);
    } catch (const Error& error) {
      give_up_replacement(result_.ranks.size() - 1, error.what());
    }
  }

  void on_end(std::size_t index, int wait_status) {
    if (!running_.contains(index)) return;
    read_notices();  // what it said before it ended
    RankResult& rank = result_.ranks[index];
    rank.exit_status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
    rank.signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    rank.end_time = Clock::now();
    const std::optional<Notice::Kind> standing = running_.extract(index).mapped().standing;
    if (standing == Notice::Kind::not_needed) return;
    const std::string who = describe(rank);
    if (standing == Notice::Kind::gave_up) {
      if (!first_loss_) first_loss_ = {who + " could not join the job", rank.rank};
      return notify(who + " could not join the job");
    }
    if (rank.succeeded()) nodes_.note_end(std::nullopt);
    if (may_die(rank.rank)) return;
    needed_rank_ended_ = true;
    if (rank.succeeded() || rank.ended_by_launcher) return;

    const JobFailure failure{fmt::format("{} failed first: it {}", who, describe_end(rank)), rank.rank};
    if (!spec_.keep_going) return nodes_.fail(failure);
    if (!first_loss_) first_loss_ = failure;
    nodes_.note_end(
        JobFailure{fmt::format("{} {}, and no rank went on after it", who, describe_end(rank)), rank.rank});
    const bool is_replaced = can_replace();
    notify(fmt::format("{} {}; {}", who, describe_end(rank),
                       is_replaced ? "starting another" : "the other ranks go on"));
    // Until init() has returned, the others are waiting for that very rank.
    if (is_replaced) return replace(rank.rank, rank.is_newcomer || standing);
    const auto starts_again = [this](const auto& one) {
      return std::cmp_greater_equal(one.first, spec_.ranks) && !result_.ranks[one.first].is_newcomer &&
             !one.second.standing;
    };
    // They would wait for this one in vain.
    if (job_ == 0 && !running_.empty() && std::ranges::all_of(running_, starts_again))
      nodes_.fail(*first_loss_);
  }

  const JobSpec& spec_;
  const RankSetup& setup_;
  Processes& processes_;
  Nodes& nodes_;
  SignalFd* signals_;
  std::optional<NoticeBox> notices_;
  std::uint64_t job_ = 0;
  JobResult result_;
  std::map<std::size_t, Running> running_;  // by index in the result
  std::optional<JobFailure> first_loss_;    // under keep_going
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

JobResult supervise(const JobSpec& spec, const RankSetup& setup, Processes& processes, Nodes& nodes,
                    SignalFd* signals) {
  return Supervisor(spec, setup, processes, nodes, signals).run();
}

}  // namespace collectives::detail
