#include "engine.h"

#include <pthread.h>
#include <unistd.h>

#include "errors.h"
#include "interpreter.h"

namespace collectives::pytorch {
namespace {

/// getpid(), without a system call.
pid_t this_process() {
  static pid_t process = ::getpid();
  [[maybe_unused]] static const int once = ::pthread_atfork(nullptr, nullptr, [] { process = ::getpid(); });
  return process;
}

}  // namespace

Engine::Engine(std::shared_ptr<World> world, const ProcessGroup& collectives,
               const ProcessGroup& point_to_point, const std::string& note)
    : process_(this_process()),
      ranks_(collectives.ranks()),
      rank_(collectives.rank()),
      transport_(collectives.backend_name()),
      world_(std::move(world)),
      calls_(collectives, note),
      transfers_(std::make_shared<Transfers>(point_to_point, note)) {}

void Engine::call(Call call, const CallOptions& options) {
  refuse_if_forked();  // before the queue's lock, which a thread of the parent may have held at the fork
  if (calls_.try_call(call, options)) return;
  const auto work =
      c10::make_intrusive<TorchWork>(rank_, c10d::OpType::UNKNOWN, nullptr, std::vector<Tensors>());
  submit(std::move(call), options, work);
  work->wait(kNoTimeout);
}

void Engine::refuse_if_forked() const {
  require(this_process() == process_, "a forked child cannot use its parent's process group");
}

void Engine::submit(Call call, const CallOptions& options, const WorkPtr& work) {
  refuse_if_forked();
  work->drive = [engine = weak_from_this(), &mine = *work](Deadline deadline) {
    const auto alive = engine.lock();
    if (!alive || mine.isCompleted()) return;
    alive->refuse_if_forked();
    // A call cannot be left half-way, so a wait with a deadline makes none.
    if (deadline) return alive->calls_.hurry();
    alive->calls_.help(mine);
  };
  work->origin = {weak_from_this(), reinterpret_cast<std::uintptr_t>(this), ++submitted_};
  calls_.submit(std::move(call), options, work);
}

std::function<void()> Engine::add_callback(const Origin& origin, std::function<void()> run) {
  if (const auto engine = origin.engine.lock()) {
    engine->refuse_if_forked();
    if (auto callback = engine->calls_.add_callback(origin.number, run)) {
      return [weak = origin.engine, callback = std::move(callback)] {
        if (const auto alive = weak.lock()) alive->calls_.note_ready(callback);
      };
    }
  }
  run();
  return [] {};
}

bool Engine::wait_for_callbacks(const Origin& origin, Deadline deadline) {
  const auto engine = origin.engine.lock();
  return !engine || this_process() != engine->process_ ||
         engine->calls_.wait_for_callbacks(origin.number, deadline);
}

std::shared_ptr<World> Engine::world() {
  const std::lock_guard lock(world_mutex_);
  require(world_ != nullptr, "the process group has been destroyed");
  return world_;
}

void Engine::abort() {
  calls_.abort();
  transfers_->abort();
}

void Engine::drain() {
  const std::lock_guard closing(closing_);
  calls_.close({});
  transfers_->finish_sends();
}

void Engine::close(Deadline deadline) {
  if (this_process() != process_) {
    // The threads are not in this process, so they can never be joined.
    static auto* const inherited = new std::vector<std::shared_ptr<Engine>>;
    inherited->push_back(shared_from_this());
    return;
  }
  if (TorchWork::in_callback()) {
    // The operation that is calling back has to finish first.
    std::thread([self = shared_from_this(), deadline] { self->close(deadline); }).detach();
    return;
  }
  const WithoutGil released;
  if (!deadline) drain();
  const std::lock_guard closing(closing_);
  calls_.close(deadline);
  transfers_->close(*(deadline ? deadline : short_deadline()));
  std::shared_ptr<World> last_use;
  const std::lock_guard lock(world_mutex_);
  last_use.swap(world_);
}

}  // namespace collectives::pytorch
