// The step lists, run on a model of a transport that buffers nothing and keeps to the order of issue.
#include <collectives/schedule.h>

#include <set>

#include "pipeline/batch_steps.h"
#include "pipeline/stamp.h"

namespace collectives::pipeline::test {
namespace {

using StepLists = std::vector<std::vector<Step>>;

std::ptrdiff_t count_steps(const std::vector<Step>& steps, Step::Kind kind) {
  return std::ranges::count(steps, kind, &Step::kind);
}

/// Each stage does one thing at a time. A transfer needs both its ends to be in their exchanges. It is paired
/// by its order alone, as with one tag, and only then is it checked for being the right one.
class StrictTransport {
 public:
  /// An exchange is several in a row, as when shapes go ahead of their data.
  static constexpr int rounds = 3;

  StrictTransport(const StepLists& lists, int chunks)
      : lists_(lists),
        stages_(static_cast<int>(lists.size())),
        parts_(stages_ * chunks),
        splits_(count_steps(lists[0], Step::Kind::backward_weights) != 0),
        ranks_(stages_) {}

  /// The time at the end, or nothing if stages wait for ever. `cost` is that of a forward on a stage; a
  /// backward takes twice as long, in one step or in two.
  std::optional<double> run(const std::function<double(int)>& cost) {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < stages_; ++stage) {
        while (advance(stage, cost(stage))) moved = true;
      }
    }
    double end = 0;
    for (int stage = 0; stage < stages_; ++stage) {
      if (ranks_[stage].next != lists_[stage].size()) return std::nullopt;
      end = std::max(end, ranks_[stage].time);
    }
    return end;
  }

  /// Whether all that is left is each micro-batch's result, on the first stage.
  bool delivered(int micro_batches) const {
    std::size_t left = 0;
    for (const Rank& rank : ranks_) left += rank.holds.size();
    for (int number = 0; number < micro_batches; ++number) {
      if (ranks_[0].holds.count({Message::Kind::result, number, 0}) != 1) return false;
    }
    return sound_ && backwards_.empty() && std::cmp_equal(left, micro_batches);
  }

 private:
  /// What it is, its micro-batch, and the part of the model that needs it.
  using Item = std::tuple<Message::Kind, int, int>;
  struct Rank {
    std::size_t next = 0;
    int round = 0;
    bool entered = false;
    std::vector<Message> open;
    double time = 0;
    std::multiset<Item> holds;
  };

  void consume(Rank& rank, const Item& item) { sound_ &= !rank.holds.extract(item).empty(); }

  void compute(int stage, const Step& step) {
    Rank& rank = ranks_[stage];
    const int part = step.chunk * stages_ + stage;
    const int number = step.micro_batch;
    if (step.kind == Step::Kind::forward) {
      if (part > 0) consume(rank, {Message::Kind::activations, number, part});
      rank.holds.insert(part + 1 < parts_ ? Item{Message::Kind::activations, number, part + 1}
                                          : Item{Message::Kind::result, number, 0});
      sound_ &= forwards_.emplace(number, part).second;
    } else if (step.kind == Step::Kind::backward_weights) {
      sound_ &= backwards_.erase({number, part}) == 1;
    } else {
      if (splits_) backwards_.emplace(number, part);
      if (part + 1 < parts_) consume(rank, {Message::Kind::gradients, number, part});
      if (part > 0) rank.holds.emplace(Message::Kind::gradients, number, part - 1);
      sound_ &= forwards_.erase({number, part}) == 1;
    }
  }

  bool advance(int stage, double cost) {
    Rank& rank = ranks_[stage];
    if (rank.next == lists_[stage].size()) return false;
    const Step& step = lists_[stage][rank.next];
    if (step.kind != Step::Kind::exchange) {
      compute(stage, step);
      rank.time += step.kind == Step::Kind::forward || splits_ ? cost : 2 * cost;
      ++rank.next;
    } else if (!rank.entered) {
      rank.open = step.messages;
      rank.entered = true;
    } else if (rank.open.empty()) {
      rank.entered = false;
      rank.round = (rank.round + 1) % rounds;
      if (rank.round == 0) ++rank.next;
    } else {
      return std::erase_if(rank.open, [&](const Message& end) { return end.is_send && send(stage, end); }) !=
             0;
    }
    return true;
  }

  bool send(int stage, const Message& sent) {
    Rank& from = ranks_[stage];
    Rank& to = ranks_.at(sent.peer);
    const auto got =
        std::ranges::find_if(to.open, [&](const Message& end) { return !end.is_send && end.peer == stage; });
    if (sent.peer == stage || got == to.open.end()) return false;
    sound_ &= from.round == to.round && got->kind == sent.kind && got->micro_batch == sent.micro_batch;
    if (from.round == rounds - 1) {
      const int part = got->chunk * stages_ + sent.peer;
      const int maker = sent.chunk * stages_ + stage;
      sound_ &= part == (sent.kind == Message::Kind::gradients ? maker - 1 : (maker + 1) % parts_);
      consume(from, {sent.kind, sent.micro_batch, part});
      to.holds.emplace(sent.kind, sent.micro_batch, part);
    }
    from.time = to.time = std::max(from.time, to.time);
    to.open.erase(got);
    return true;
  }

  const StepLists& lists_;
  int stages_;
  int parts_;
  bool splits_;
  std::vector<Rank> ranks_;
  std::set<std::pair<int, int>> forwards_;
  std::set<std::pair<int, int>> backwards_;
  bool sound_ = true;
};

double eight(int /*stage*/) { return 8; }

void expect_sound(Schedule schedule, int stages, int micro_batches, int chunks) {
  const StepLists lists = make_schedule(schedule, stages, micro_batches, chunks);
  StrictTransport transport(lists, chunks);
  const std::optional<double> time = transport.run(eight);
  const bool trains = schedule != Schedule::forward_only;
  bool right = time && transport.delivered(micro_batches);
  for (const std::vector<Step>& steps : lists) {
    right &= count_steps(steps, Step::Kind::forward) == micro_batches * chunks &&
             count_steps(steps, Step::Kind::backward) == (trains ? micro_batches * chunks : 0);
  }
  // With fewer micro-batches than stages, they cannot fill the ring.
  const int textbook = std::max(micro_batches * chunks + stages - 1, stages * chunks + micro_batches - 1);
  // Each stage after the first saves two thirds of a micro-batch's time, or one if there are too few to fill
  // it.
  const int saved =
      schedule == Schedule::zero_bubble ? 8 * (stages - 1 + std::min(stages, micro_batches) - 1) : 0;
  if (chunks == 1 || micro_batches % stages == 0) right &= time == textbook * (trains ? 24 : 8) - saved;
  EXPECT_TRUE(right) << to_string(schedule) << ", " << stages << " stages, " << micro_batches
                     << " micro-batches, " << chunks << " chunks: time " << time.value_or(-1);
}

TEST(Schedules, FinishInTheTextbookTimeWithNothingBuffered) {
  for (int stages = 1; stages <= 9; ++stages) {
    for (int micro_batches = 1; micro_batches <= 3 * stages + 2; ++micro_batches) {
      for (const Schedule schedule :
           {Schedule::forward_only, Schedule::gpipe, Schedule::one_f_one_b, Schedule::zero_bubble}) {
        expect_sound(schedule, stages, micro_batches, 1);
      }
      for (int chunks = 1; chunks <= 4; ++chunks)
        expect_sound(Schedule::interleaved, stages, micro_batches, chunks);
    }
  }
  for (const int micro_batches : {5, 31, 32, 63}) expect_sound(Schedule::interleaved, 32, micro_batches, 3);
  expect_sound(Schedule::one_f_one_b, 64, 100, 1);
}

TEST(Schedules, DeadlockInTheModelOnceTheirExchangesAreTakenApart) {
  StepLists lists(2);
  const StepLists whole = make_schedule(Schedule::one_f_one_b, 2, 4);
  for (int stage = 0; stage < 2; ++stage) {
    for (Step step : whole[stage]) {
      if (step.kind != Step::Kind::exchange) lists[stage].push_back(step);
      std::ranges::sort(step.messages, std::greater(), &Message::is_send);
      for (const Message& message : step.messages) lists[stage].push_back({step.kind, 0, 0, {message}});
    }
  }
  EXPECT_FALSE(StrictTransport(lists, 1).run(eight).has_value());
}

TEST(Schedules, OneFOneBGoesAtTheSlowestStagesPaceAndBoundsWhatEachHolds) {
  const StepLists lists = make_schedule(Schedule::one_f_one_b, 4, 16);
  EXPECT_EQ(StrictTransport(lists, 1).run(eight), 456);
  const auto slow_last = [](int stage) { return stage == 3 ? 8.8 : 8.0; };
  EXPECT_NEAR(StrictTransport(lists, 1).run(slow_last).value_or(0), 494.4, 1e-9);
  for (int stage = 0; stage < 4; ++stage) {
    int held = 0;
    int most = 0;
    for (const Step& step : lists[stage]) {
      if (step.kind != Step::Kind::exchange) held += step.kind == Step::Kind::forward ? 1 : -1;
      most = std::max(most, held);
    }
    EXPECT_EQ(most, 4 - stage);
  }
}

/// Whether micro-batch n can have slot n % `slots` of its chunk to itself.
bool keeps_to_slots(const std::vector<Step>& steps, Step::Kind frees, const std::vector<int>& slots) {
  std::set<std::pair<int, int>> taken;
  return std::ranges::all_of(steps, [&](const Step& step) {
    const std::pair slot(step.chunk, step.micro_batch % slots[step.chunk]);
    return step.kind == Step::Kind::forward ? taken.insert(slot).second
                                            : step.kind != frees || taken.erase(slot) == 1;
  });
}

void expect_sound_at_other_lengths(const Plan& plan) {
  const auto stages = static_cast<int>(plan.layers.size());
  const auto chunks = static_cast<int>(plan.layers[0].size());
  const StepLists planned = make_schedule(plan.schedule, stages, plan.micro_batches, chunks);
  const auto frees =
      plan.schedule == Schedule::zero_bubble ? Step::Kind::backward_weights : Step::Kind::backward;
  for (int length = 1; length <= 2 * plan.micro_batches + 3; ++length) {
    const StepLists lists = detail::schedule_batch(plan, length);
    StrictTransport transport(lists, chunks);
    bool right = transport.run(eight) && transport.delivered(length);
    for (int stage = 0; stage < stages; ++stage) {
      right &=
          count_steps(lists[stage], frees) == length * chunks &&
          keeps_to_slots(lists[stage], frees, detail::count_slots(plan.schedule, planned[stage], chunks));
      // The runner takes this step before it knows the length.
      const std::vector<Message> first = {{Message::Kind::activations, false, stage - 1}};
      right &= stage == 0 || lists[stage][0].messages == first;
    }
    const bool is_full_chain =
        chunks == 1 && plan.schedule != Schedule::gpipe && plan.micro_batches >= stages;
    if (is_full_chain || length == plan.micro_batches)
      right &= lists == make_schedule(plan.schedule, stages, length, chunks);
    EXPECT_TRUE(right) << to_json(plan) << length << " micro-batches";
  }
}

TEST(Schedules, TakeBatchesOfOtherLengthsWithinThePlansSlots) {
  for (int stages = 1; stages <= 5; ++stages) {
    for (int planned = 1; planned <= 2 * stages + 1; ++planned) {
      for (const Schedule schedule : {Schedule::gpipe, Schedule::one_f_one_b, Schedule::zero_bubble}) {
        expect_sound_at_other_lengths({split_evenly(15, stages), schedule, planned});
      }
      for (const int chunks : {2, 3}) {
        expect_sound_at_other_lengths({split_evenly(15, stages, chunks), Schedule::interleaved, planned});
      }
    }
  }
}

TEST(Schedules, RefuseWrongCountsAndNames) {
  constexpr ErrorCode invalid = ErrorCode::invalid_argument;
  expect_failure(invalid, "stages is 0", [] { make_schedule(Schedule::gpipe, 0, 1); });
  expect_failure(invalid, "micro_batches is -1", [] { make_schedule(Schedule::gpipe, 1, -1); });
  expect_failure(invalid, "only interleaved takes 2", [] { make_schedule(Schedule::gpipe, 2, 2, 2); });
  expect_failure(invalid, "is 10000000000", [] { make_schedule(Schedule::gpipe, 100'000, 100'000); });
  expect_failure(invalid, "interleaved, zero-bubble", [] { parse_schedule("zigzag"); });
  EXPECT_TRUE(parse_schedule("Zero-Bubble") == Schedule::zero_bubble);
  EXPECT_TRUE(parse_schedule("1F1B") == Schedule::one_f_one_b);
}

}  // namespace
}  // namespace collectives::pipeline::test
