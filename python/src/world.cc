#include "world.h"

#include <collectives/error.h>
#include <collectives/init.h>

#include <thread>

#include "engine.h"
#include "interpreter.h"

namespace collectives::pytorch {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override { store_.set(key, value); }

  /// Polls, because a wait that runs out makes PyTorch's stores log warnings.
  std::optional<std::string> get(const std::string& key, std::chrono::milliseconds timeout) override {
    constexpr std::chrono::milliseconds longest_nap(50);
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    for (std::chrono::milliseconds nap(1); !store_.check({key}); nap = std::min(2 * nap, longest_nap)) {
      if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
      std::this_thread::sleep_for(nap);
    }
    return store_.get_to_str(key);
  }

 private:
  c10d::Store& store_;
};

GroupOptions world_options(const std::string& name, std::chrono::milliseconds timeout) {
  return {
      .name = name, .device_backend = BackendKind::automatic, .timeout = timeout, .device = Device::cpu()};
}

/// A loss explains the timeouts and aborts that follow from it.
int weight_of(const Error& error) {
  return error.code() == ErrorCode::peer_lost ? 2 : error.code() == ErrorCode::timeout ? 1 : 0;
}

}  // namespace

std::shared_ptr<World> World::join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   const GlobalRanks& global_ranks, const std::string& name,
                                   std::chrono::milliseconds timeout) {
  return interruptibly(global_ranks, [=] {
    TorchStore adapter(*store);
    return std::make_shared<World>(init(rank, size, adapter, world_options(name, timeout)));
  });
}

std::shared_ptr<World> World::join_launched(std::chrono::milliseconds timeout) {
  return interruptibly({}, [=] { return std::make_shared<World>(init(world_options("world", timeout))); });
}

GroupCoordinator World::new_group(const std::vector<int>& ranks, const std::string& name,
                                  std::chrono::milliseconds timeout) {
  std::map<int, int> place_of;
  for (const int world_rank : root_.ranks()) place_of.emplace(world_rank, place_of.size());
  std::vector<int> places(ranks.size());
  std::ranges::transform(ranks, places.begin(), [&](int world_rank) { return place_of.at(world_rank); });

  const std::lock_guard lock(mutex_);
  const auto attempt = [&](const GroupOptions& options) {
    return root_.new_group(places, c10::str(c10::ArrayRef<int>(ranks), " #", ++formed_[ranks]), options);
  };
  try {
    return attempt({.name = name, .timeout = timeout});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::contract_violation) throw;
  }
  // The library wants all to pass the same timeout. To find that they did not, all must have arrived.
  return attempt({.name = name});
}

std::shared_ptr<Engine> World::form(const std::vector<int>& ranks, const std::string& name,
                                    std::chrono::milliseconds timeout, const GlobalRanks& global_ranks) {
  auto engine = interruptibly(global_ranks, [self = shared_from_this(), ranks, name, timeout, global_ranks] {
    const ProcessGroup collectives = self->new_group(ranks, name, timeout).cpu_group();
    const ProcessGroup point_to_point = self->new_group(ranks, name + "/p2p", timeout).cpu_group();
    return std::make_shared<Engine>(self, collectives, point_to_point, global_ranks);
  });
  enrol(engine);
  const std::lock_guard lock(engines_mutex_);
  std::erase_if(engines_, [](const auto& one) { return one.expired(); });
  engines_.push_back(engine);
  return engine;
}

void World::fail_engines(const std::string& reason) {
  const WithoutGil released;
  std::vector<std::shared_ptr<Engine>> engines;
  std::optional<Error> cause;
  const std::lock_guard lock(engines_mutex_);
  for (const auto& one : engines_) {
    const auto engine = one.lock();
    if (!engine) continue;
    engines.push_back(engine);
    const std::optional<Error> failure = engine->failure();
    if (failure && (!cause || weight_of(*failure) > weight_of(*cause))) cause = failure;
  }
  for (const auto& engine : engines) engine->abort(passing_on(cause, reason));
}

std::shared_ptr<World> World::succeed(GroupCoordinator (GroupCoordinator::*call)()) {
  return interruptibly(GlobalRanks::of_default_group(root_.ranks()), [this, self = shared_from_this(), call] {
    const GroupCoordinator next = (root_.*call)();
    if (call == &GroupCoordinator::grow && next.size() == root_.size()) return std::shared_ptr<World>();
    const std::lock_guard lock(engines_mutex_);
    successor_ = std::make_shared<World>(next);
    successor_->is_newcomer_ = is_newcomer_ && engines_.empty();
    return successor_;
  });
}

std::shared_ptr<World> World::latest() {
  const std::lock_guard lock(engines_mutex_);
  return successor_ ? successor_->latest() : shared_from_this();
}

std::shared_ptr<World> World::shrink() {
  fail_engines("it is in shrink()");
  return succeed(&GroupCoordinator::shrink);
}

std::shared_ptr<World> World::repair() {
  fail_engines("it is in repair()");
  return succeed(&GroupCoordinator::repair);
}

std::shared_ptr<World> World::grow() { return succeed(&GroupCoordinator::grow); }

}  // namespace collectives::pytorch
