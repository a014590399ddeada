// One rank's part in a plan.
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "base/fork.h"
#include "base/text.h"
#include "soak/plan.h"

namespace collectives::soak {
namespace {

/// Runs out only if something hangs.
constexpr Milliseconds long_timeout = std::chrono::seconds(30);

std::int64_t now() { return Clock::now().time_since_epoch().count(); }

class Follower {
 public:
  Follower(const Plan& plan, const TrialOptions& options)
      : plan_(plan),
        plant_(options.plant),
        timeout_(plan.fault == Fault::stop ? options.deadline : long_timeout),
        groups_(plan.groups.size() + 1),
        first_errors_(groups_.size()) {}

  void run() {
    groups_[0] = init({.timeout = long_timeout, .device = Device::cpu()});
    rank_ = groups_[0]->rank();
    if (plant_ == Defect::leak) detail::abandon(std::make_shared<GroupCoordinator>(*groups_[0]));
    // A rank that has passed this knows that no fault can catch another inside init().
    attempt(0, [&] { groups_[0]->barrier(); });
    for (int index = 0; index < std::ssize(plan_.steps); ++index) take_step(index);
    finish_pending(0);
    if (timer_.joinable()) timer_.join();
    // The fault has struck by now, so these fail in every group that it must break.
    for (int group = static_cast<int>(plan_.groups.size()) - 1; group >= 0; --group) {
      if (groups_[group]) call_now(group, {.kind = Kind::barrier}, false);
    }
    if (plan_.groups[plan_.target].contains(rank_)) recover();
    groups_.clear();
    if (plant_ == Defect::touch && !poisoned_.empty()) poisoned_.front()->corrupt();
    for (const auto& call : poisoned_) {
      if (!call->is_untouched()) report(Defect::touch, "a buffer changed after its call had failed");
    }
    report("finished", {});
  }

 private:
  using CallPointer = std::shared_ptr<CheckedCall>;

  void take_step(int index) {
    const Step& step = plan_.steps[index];
    const bool has_fault = index == plan_.fault_step;
    const bool is_mismatch = has_fault && plan_.fault == Fault::mismatch;
    if (!step.children.empty()) {
      if (has_fault) start_timer();
      return make_children(step);
    }
    if (!groups_[step.group]) return;
    GroupCoordinator& group = *groups_[step.group];
    const Call call = is_mismatch && is_victim() ? plan_.wrong_call : step.call;
    const auto checked = std::make_shared<CheckedCall>(call, group.rank(), group.size());
    // A transfer's mismatch need only stop its receiver.
    const int sender = group.ranks()[(group.rank() + group.size() - call.root) % group.size()];
    const bool must_fail = is_mismatch && (!is_transfer(call.kind) || sender == plan_.victim);
    if (has_fault) start_timer();

    const auto complete = [=, this, id = step.group] { complete_call(id, checked, must_fail); };
    if (step.action == Step::Action::async_call) {
      attempt(step.group, [&] {
        const auto work = std::make_shared<Work>(group.async([=, this, id = step.group] {
          if (start_call(id, checked)) complete();
        }));
        pending_.emplace_back([work] { work->wait(); });
      });
    } else if (start_call(step.group, checked)) {
      if (call.kind == Kind::isend_irecv) {
        pending_.emplace_back(complete);
      } else {
        complete();
      }
    }
    finish_pending(index % 3);
  }

  void finish_pending(std::size_t keep) {
    for (; pending_.size() > keep; pending_.pop_front()) pending_.front()();
  }

  void call_now(int id, const Call& call, bool corrupt) {
    const auto checked = std::make_shared<CheckedCall>(call, groups_[id]->rank(), groups_[id]->size());
    if (!start_call(id, checked)) return;
    if (corrupt) checked->corrupt();
    complete_call(id, checked, false);
  }

  bool start_call(int id, const CallPointer& call) {
    const bool had_failed = !first_error(id).empty();
    if (!attempt(id, [&] { call->start(*groups_[id], {.timeout = timeout_}); })) return poison(call);
    if (had_failed) report(Defect::result, fmt::format("group {} took a call after it had failed", id));
    return true;
  }

  bool complete_call(int id, const CallPointer& call, bool must_fail) {
    if (!attempt(id, [&] { call->finish(); })) return poison(call);
    const std::string wrong = must_fail ? "a call that did not match succeeded" : call->check();
    if (!wrong.empty()) report(Defect::result, fmt::format("in group {}, {}", id, wrong));
    return true;
  }

  /// Returns false, for the callers to pass on.
  bool poison(const CallPointer& call) {
    call->poison();
    const std::lock_guard lock(mutex_);
    poisoned_.push_back(call);
    return false;
  }

  /// Returns whether `body` succeeded. If it fails a group, every later error there must be the same.
  template <class Body>
  bool attempt(int id, const Body& body, bool fails_group = true) {
    const std::int64_t began = now();
    ++calls_in_progress_;
    try {
      body();
      --calls_in_progress_;
      return true;
    } catch (const Error& error) {
      --calls_in_progress_;
      std::vector<std::int64_t> numbers = {id, static_cast<int>(error.code()), began, now()};
      numbers.insert(numbers.end(), error.culprits().begin(), error.culprits().end());
      const std::lock_guard lock(mutex_);
      std::string& first = first_errors_[id];
      if (first == error.what()) return false;
      report("error", numbers, error.what());
      if (fails_group && !std::exchange(first, error.what()).empty()) {
        report(Defect::blame, fmt::format("group {} threw two different errors", id));
      }
      return false;
    }
  }

  std::string first_error(int id) {
    const std::lock_guard lock(mutex_);
    return first_errors_[id];
  }

  void make_children(const Step& step) {
    std::vector<std::vector<int>> lists;
    std::optional<int> mine;
    for (const int child : step.children) {
      lists.push_back(plan_.groups[child].ranks_in_parent);
      if (plan_.groups[child].contains(rank_)) mine = child;
    }
    std::optional<GroupCoordinator> made;
    const GroupOptions options{.timeout = timeout_};
    const auto make = [&] {
      GroupCoordinator& parent = *groups_[step.group];
      if (step.action == Step::Action::split_group) {
        made = parent.split_group(lists, options);
      } else if (mine) {
        made = parent.new_group(lists[0], std::to_string(*mine), options);
      }
    };
    if (groups_[step.group]) attempt(step.group, make, false);
    if (!mine) return;
    if (!made) return report("lacks", {*mine});
    if (made->ranks() != plan_.groups[*mine].ranks) report(Defect::result, "a child has the wrong ranks");
    groups_[*mine] = made;
    // A rank that has passed this knows that every member has the group, and so can shrink it.
    call_now(*mine, {.kind = Kind::barrier}, false);
  }

  bool is_victim() const {
    const std::vector<int>& members = plan_.groups[plan_.steps[plan_.fault_step].group].ranks;
    const int scapegoat = members[members[0] == plan_.victim ? 1 : 0];
    return rank_ == (plant_ == Defect::blame ? scapegoat : plan_.victim);
  }

  void start_timer() {
    if (!is_victim()) return;
    if (plan_.fault == Fault::mismatch) return report("fault", {now(), 1});
    timer_ = std::jthread([this] {
      std::this_thread::sleep_for(plan_.delay);
      report("fault", {now(), calls_in_progress_ > 0 ? 1 : 0});
      if (plan_.fault == Fault::abort) return groups_[plan_.target]->abort();
      ::kill(::getpid(), plan_.fault == Fault::kill ? SIGKILL : SIGSTOP);
      // A signal can take a moment to reach every thread, and the rank must not go on meanwhile.
      ::pause();
    });
  }

  void recover() {
    const int id = static_cast<int>(plan_.groups.size());
    if (!attempt(id, [&] { groups_[id] = groups_[plan_.target]->shrink(); })) return;
    const std::vector<int>& lost = groups_[id]->shrink_report().lost_ranks;
    if (groups_[id]->ranks() != plan_.survivors() ||
        lost != std::vector<int>(plan_.victim_is_lost() ? 1 : 0, plan_.victim)) {
      return report(Defect::blame,
                    fmt::format("shrink() kept {{{}}} and lost {{{}}}",
                                detail::format_list(groups_[id]->ranks()), detail::format_list(lost)));
    }
    for (const Call& call : plan_.calls_after) call_now(id, call, false);
    call_now(id, {.kind = Kind::all_reduce, .count = 1}, plant_ == Defect::result);
  }

  const Plan& plan_;
  std::optional<Defect> plant_;
  Milliseconds timeout_;
  int rank_ = 0;
  /// As in the plan, and then the shrunk one.
  std::vector<std::optional<GroupCoordinator>> groups_;
  /// Each waits for something that an earlier step left running.
  std::deque<std::function<void()>> pending_;
  std::atomic<int> calls_in_progress_ = 0;
  std::jthread timer_;

  std::mutex mutex_;
  std::vector<std::string> first_errors_;
  std::vector<CallPointer> poisoned_;
};

}  // namespace

void follow(const Plan& plan, const TrialOptions& options) { Follower(plan, options).run(); }

}  // namespace collectives::soak
