#include "world.h"

#include <collectives/error.h>
#include <collectives/init.h>

#include <thread>

#include "engine.h"
#include "errors.h"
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

std::string note_on(const std::vector<int>& global_ranks) {
  for (std::size_t rank = 0; rank < global_ranks.size(); ++rank) {
    if (global_ranks[rank] == static_cast<int>(rank)) continue;
    return c10::str("\nA world rank here is a position in this list of global ranks: ",
                    c10::ArrayRef<int>(global_ranks), ".");
  }
  return {};
}

/// `make` must own what it uses, because it outlives an interrupted caller.
template <class Make>
auto interruptibly(const std::string& note, Make make) {
  const auto made = std::make_shared<decltype(make())>();
  try {
    run_interruptibly([made, make = std::move(make)] { *made = make(); });
  } catch (const Error& error) {
    fail(error.what(), note);
  }
  return *made;
}

}  // namespace

std::shared_ptr<World> World::join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   const std::vector<int>& global_ranks, const std::string& name,
                                   std::chrono::milliseconds timeout) {
  const GroupOptions options{
      .name = name, .device_backend = BackendKind::automatic, .timeout = timeout, .device = Device::cpu()};
  const std::string note = note_on(global_ranks);
  return interruptibly(note, [=] {
    TorchStore adapter(*store);
    return std::make_shared<World>(init(rank, size, adapter, options), note);
  });
}

std::shared_ptr<Engine> World::form(const std::vector<int>& ranks, const std::string& name,
                                    std::chrono::milliseconds timeout) {
  auto engine = interruptibly(note_, [this, self = shared_from_this(), ranks, name, timeout] {
    const std::lock_guard lock(mutex_);
    const auto attempt = [&](const GroupOptions& options) {
      const std::string key = c10::str(c10::ArrayRef<int>(ranks), " #", ++formed_[ranks]);
      return ProcessGroup(root_.new_group(ranks, key, options).cpu_group());
    };
    const auto group = [&](const std::string& label) {
      try {
        return attempt({.name = label, .timeout = timeout});
      } catch (const Error& error) {
        if (error.code() != ErrorCode::contract_violation) throw;
      }
      // The library wants all to pass the same timeout. To find that they did not, all must have arrived.
      return attempt({.name = label});
    };
    const ProcessGroup collectives = group(name);
    return std::make_shared<Engine>(self, collectives, group(name + "/p2p"), note_);
  });
  enrol(engine);
  return engine;
}

}  // namespace collectives::pytorch
