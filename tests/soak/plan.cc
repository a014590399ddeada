#include "soak/plan.h"

#include <numeric>

#include "base/hash.h"

namespace collectives::soak {
namespace {

constexpr int step_count = 32;
constexpr int most_groups = 6;
/// Of 4 bytes each.
constexpr int most_elements = 1 << 20;

/// Unlike the standard distributions, it gives the same numbers with every compiler.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(detail::mix(seed, 0)) {}

  int below(std::size_t limit) { return static_cast<int>(detail::mix(seed_, ++thrown_) % limit); }
  bool one_in(std::size_t chances) { return below(chances) == 0; }
  int pick(const std::vector<int>& list) { return list[below(list.size())]; }
  /// Below 2 to the power of `bits`, with every order of magnitude as likely as any other.
  int magnitude(int bits) { return below(std::size_t{2} << below(bits)); }

 private:
  std::uint64_t seed_;
  std::uint64_t thrown_ = 0;
};

std::vector<int> first_numbers(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::size_t large_count(Dice& dice, Kind kind, int size) {
  const bool one_block =
      kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::broadcast || is_transfer(kind);
  return dice.below(most_elements / (one_block ? 1 : size));
}

Call random_call(Dice& dice, int size, int key) {
  const Kind last = size > 1 ? Kind::isend_irecv : Kind::barrier;
  Call call{.kind = static_cast<Kind>(dice.below(static_cast<int>(last) + 1)), .key = key};
  call.count = dice.one_in(16) ? large_count(dice, call.kind, size) : dice.magnitude(16);
  call.root = is_transfer(call.kind) ? 1 + dice.below(size - 1) : dice.below(size);
  call.in_place = dice.one_in(2);
  return call;
}

/// Makes one or two children from a shuffle of the parent's ranks, and may leave some out.
void add_children(Plan& plan, Step& step, Dice& dice) {
  const std::vector<int> parent = plan.groups[step.group].ranks;
  std::vector<int> left = first_numbers(parent.size());
  step.action = dice.one_in(3) ? Step::Action::new_group : Step::Action::split_group;
  do {
    PlannedGroup child{.ranks = {}, .made_at = static_cast<int>(plan.steps.size())};
    const int least = left.size() > 1 && !dice.one_in(8) ? 2 : 1;
    for (int size = least + dice.below(left.size() - least + 1); size > 0; --size) {
      const int rank = dice.pick(left);
      std::erase(left, rank);
      child.ranks_in_parent.push_back(rank);
      child.ranks.push_back(parent[rank]);
    }
    step.children.push_back(static_cast<int>(plan.groups.size()));
    plan.groups.push_back(std::move(child));
  } while (step.action == Step::Action::split_group && step.children.size() < 2 && !left.empty());
}

void add_steps(Plan& plan, Dice& dice) {
  for (int index = 0; index < step_count; ++index) {
    // Meeting in the world now and then keeps a rank from waiting long for others that are merely busy.
    Step step{.group = index % 4 == 3 ? 0 : dice.below(plan.groups.size())};
    const int size = plan.groups[step.group].size();
    // The world has the long timeout, so a stop must not catch it splitting.
    const bool may_split =
        size > 1 && plan.groups.size() + 2 <= most_groups && (step.group != 0 || plan.fault != Fault::stop);
    if (index == 0 || (may_split && dice.one_in(8))) {
      add_children(plan, step, dice);
    } else {
      step.call = random_call(dice, size, index);
      if (dice.one_in(4)) step.action = Step::Action::async_call;
    }
    plan.steps.push_back(std::move(step));
  }
}

/// Differs from `call` in one way that the contract forbids.
Call twist(Call call, int size, Dice& dice) {
  const Kind kind = call.kind;
  const bool has_root =
      kind == Kind::reduce || kind == Kind::broadcast || kind == Kind::gather || kind == Kind::scatter;
  const int way = is_transfer(kind) ? 0 : dice.below(5);
  if (kind == Kind::barrier) {
    call.kind = Kind::all_reduce;
  } else if (way == 1) {
    call.kind = static_cast<Kind>((static_cast<int>(kind) + 1 + dice.below(11)) % 12);
  } else if (way == 2) {
    call.type = DataType::float32;
  } else if (way == 3 && kind <= Kind::reduce_scatter_v) {
    call.op = ReduceOp::max;
  } else if (way == 4 && has_root) {
    call.root = (call.root + 1) % size;
  } else {
    call.extra = 1 + dice.magnitude(18);
  }
  return call;
}

void place_fault(Plan& plan, Dice& dice) {
  std::vector<int> candidates;
  for (int index = plan.fault == Fault::stop ? 1 : 0; index < step_count; ++index) {
    const Step& step = plan.steps[index];
    if (plan.groups[step.group].size() > 1 && (step.children.empty() || plan.fault != Fault::mismatch)) {
      // Making a group has more ways to go wrong than a call has.
      candidates.insert(candidates.end(), step.children.empty() ? 1 : 3, index);
    }
  }
  plan.fault_step = dice.pick(candidates);
  Step& step = plan.steps[plan.fault_step];
  const int size = plan.groups[step.group].size();
  plan.victim = dice.pick(plan.groups[step.group].ranks);
  // Only the world's timeout is long enough to wait for ranks that are still timing out elsewhere.
  plan.target = plan.fault == Fault::stop ? 0 : step.group;
  plan.delay = std::chrono::microseconds(dice.magnitude(14));
  if (dice.one_in(2)) step.call.count = large_count(dice, step.call.kind, size);
  plan.wrong_call = twist(step.call, size, dice);
}

}  // namespace

Plan::Plan(std::uint64_t seed) : fault(static_cast<Fault>(seed % fault_names.size())) {
  Dice dice(seed);
  hosts.resize(2 + dice.below(5));
  const int layout = dice.below(3);
  backend = std::array{"shm", "tcp", "auto"}.at(layout);
  if (backend == "auto") std::ranges::generate(hosts, [&] { return dice.below(3); });
  groups.push_back({.ranks = first_numbers(hosts.size())});
  add_steps(*this, dice);
  place_fault(*this, dice);
  for (int index = 0; index < 6; ++index) {
    calls_after.push_back(random_call(dice, static_cast<int>(survivors().size()), step_count + index));
  }
}

std::vector<int> Plan::survivors() const {
  std::vector<int> ranks = groups[target].ranks;
  if (victim_is_lost()) std::erase(ranks, victim);
  return ranks;
}

}  // namespace collectives::soak
