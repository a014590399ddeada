// A schedule is made in three moves: each stage's order of computing, a clock tick for every computation, and
// the transfers, each just before the tick that needs it. All stages list their exchanges by tick and then by
// link, and that one order is what rules out deadlock.
#include <collectives/schedule.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <tuple>

#include "base/errors.h"
#include "base/names.h"
#include "base/text.h"
#include "pipeline/counts.h"
#include "pipeline/order.h"

namespace collectives::detail {
namespace {

using pipeline::Schedule;
using pipeline::Step;

constexpr auto schedule_names =
    std::to_array<std::string_view>({"forward-only", "gpipe", "1f1b", "interleaved", "zero-bubble"});

class Scheduler {
 public:
  Scheduler(int stages, int micro_batches, int chunks)
      : stages_(stages),
        micro_batches_(micro_batches),
        chunks_(chunks),
        paired_(is_ring(stages, chunks)),
        ticks_(std::size_t{2} * stages * chunks * micro_batches, not_yet),
        entries_(stages) {}

  StepLists make(const StepLists& computations) {
    run_clock(computations);
    StepLists lists(stages_);
    for (int stage = 0; stage < stages_; ++stage) lists[stage] = in_order(entries_[stage]);
    for (int micro_batch = 0; stages_ > 1 && micro_batch < micro_batches_; ++micro_batch) {
      lists.back().push_back(
          exchange_of({pipeline::Message::Kind::result, true, 0, micro_batch, chunks_ - 1}));
      lists.front().push_back(
          exchange_of({pipeline::Message::Kind::result, false, stages_ - 1, micro_batch, 0}));
    }
    return lists;
  }

 private:
  static constexpr int not_yet = -1;

  struct Entry {
    /// The tick; exchanges before computations; the link's turn, or forward before backward.
    std::tuple<int, bool, int> place;
    Step step;
  };

  static Step exchange_of(const pipeline::Message& message) {
    return {.kind = Step::Kind::exchange, .messages = {message}};
  }

  int& tick_of(Step::Kind kind, int micro_batch, int part) {
    const std::size_t task = static_cast<std::size_t>(part) * micro_batches_ + micro_batch;
    return ticks_[2 * task + (kind == Step::Kind::forward ? 0 : 1)];
  }

  void run_clock(const StepLists& lists) {
    std::vector<std::size_t> next(stages_);
    for (int tick = 0, finished = 0; finished < stages_; ++tick) {
      bool moved = false;
      for (int stage = 0; stage < stages_; ++stage) {
        const std::vector<Step>& list = lists[stage];
        for (const Step::Kind kind :
             {Step::Kind::forward, Step::Kind::backward, Step::Kind::backward_weights}) {
          std::size_t& at = next[stage];
          if (at == list.size() || list[at].kind != kind || !start(stage, list[at], tick)) continue;
          moved = true;
          if (++at == list.size()) ++finished;
          if (!paired_) break;
        }
      }
      if (!moved) throw std::logic_error("the stages' orders of computing contradict each other");
    }
  }

  /// Returns false if its input does not exist before `tick`.
  bool start(int stage, const Step& step, int tick) {
    if (step.kind == Step::Kind::backward_weights) {
      entries_[stage].push_back({{tick, true, 1}, step});
      return true;
    }
    const bool forward = step.kind == Step::Kind::forward;
    const int part = step.chunk * stages_ + stage;
    const int source = forward ? part - 1 : part + 1;
    if (source >= 0 && source < stages_ * chunks_) {
      const int made = tick_of(step.kind, step.micro_batch, source);
      if (made == not_yet || made >= tick) return false;
      if (const int sender = source % stages_; sender != stage) {
        const auto kind = forward ? pipeline::Message::Kind::activations : pipeline::Message::Kind::gradients;
        const std::tuple place(tick, false, turn_of(forward ? sender : stage));
        entries_[sender].push_back(
            {place, exchange_of({kind, true, stage, step.micro_batch, source / stages_})});
        entries_[stage].push_back({place, exchange_of({kind, false, sender, step.micro_batch, step.chunk})});
      }
    }
    tick_of(step.kind, step.micro_batch, part) = tick;
    entries_[stage].push_back({{tick, true, forward ? 0 : 1}, step});
    return true;
  }

  /// Link s joins stage s to the next. In a chain a stage first passes on what it has made. In a ring all
  /// links are busy at every tick, so the even ones go at once, and then the odd ones.
  int turn_of(int link) const { return paired_ ? link % 2 * stages_ + link : -link; }

  static std::vector<Step> in_order(std::vector<Entry>& entries) {
    std::ranges::stable_sort(entries, {}, &Entry::place);
    std::vector<Step> steps;
    for (std::size_t at = 0; at < entries.size(); ++at) {
      if (at > 0 && entries[at].place == entries[at - 1].place) {
        steps.back().messages.push_back(entries[at].step.messages.front());
      } else {
        steps.push_back(std::move(entries[at].step));
      }
    }
    return steps;
  }

  int stages_;
  int micro_batches_;
  int chunks_;
  /// A tick holds a forward and a backward, so that ticks are equally long around the ring. With one
  /// computation to a tick, stages that wait for their sends took 10 to 20% longer in simulation.
  bool paired_;
  std::vector<int> ticks_;
  std::vector<std::vector<Entry>> entries_;
};

}  // namespace

StepLists add_exchanges(const StepLists& computations, int micro_batches, int chunks) {
  return Scheduler(static_cast<int>(computations.size()), micro_batches, chunks).make(computations);
}

void check_plan_count(std::string_view what, long long count, int least) {
  if (count < least || count > largest_plan_count) {
    throw_invalid("{} is {}, but must be from {} to {}", what, count, least, largest_plan_count);
  }
}

void check_schedule(Schedule schedule, int stages, int micro_batches, int chunks) {
  if (static_cast<std::size_t>(schedule) >= schedule_names.size()) {
    throw_invalid("the schedule is {}, which is no Schedule", static_cast<int>(schedule));
  }
  check_plan_count("the number of stages", stages, 1);
  check_plan_count("micro_batches", micro_batches, 1);
  check_plan_count("the number of chunks", chunks, 1);
  check_plan_count("stages x chunks x micro_batches", 1LL * stages * chunks * micro_batches, 1);
  if (chunks > 1 && schedule != Schedule::interleaved) {
    throw_invalid("the schedule is {}, but only interleaved takes {} chunks on a stage", to_string(schedule),
                  chunks);
  }
}

}  // namespace collectives::detail

namespace collectives::pipeline {

std::string_view to_string(Schedule schedule) noexcept {
  return detail::name_in(detail::schedule_names, schedule);
}

Schedule parse_schedule(std::string_view name) {
  return static_cast<Schedule>(detail::parse_choice("the schedule", name, detail::schedule_names));
}

std::vector<std::vector<Step>> make_schedule(Schedule schedule, int stages, int micro_batches, int chunks) {
  detail::check_schedule(schedule, stages, micro_batches, chunks);
  return detail::add_exchanges(detail::order_computations(schedule, stages, micro_batches, chunks),
                               micro_batches, chunks);
}

}  // namespace collectives::pipeline
