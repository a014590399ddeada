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
               const ProcessGroup& point_to_point, const GlobalRanks& global_ranks)
    : process_(this_process()),
      ranks_(collectives.ranks()),
      global_ranks_(global_ranks),
      rank_(collectives.rank()),
      transport_(collectives.backend_name()),
      world_(std::move(world)),
      calls_(collectives, global_ranks),
      transfers_(std::make_shared<Transfers>(point_to_point, global_ranks)) {}

void Engine::call(Call call, const CallOptions& options) {
  refuse_if_forked();  // before the queue's lock, which a thread of the parent may have held at the fork
  bool is_done = false;
  SignalWindow::open(this, [&](SignalWindow&) { is_done = calls_.try_call(call, options); });
  if (is_done) return;
  const auto work =
      c10::make_intrusive<TorchWork>(rank_, c10d::OpType::UNKNOWN, nullptr, std::vector<Tensors>());
  submit(std::move(call), options, work);
  work->wait(kNoTimeout);
}

void Engine::refuse_if_forked() const {
  require(this_process() == process_, "a forked child cannot use its parent's process group");
}

void Engine::refuse_in_handler() const {
  require(!SignalWindow::interrupts(this),
          "a signal handler cannot use the group whose call it interrupts; set a flag, or use another group");
}

WorkPtr Engine::transfer(c10d::OpType direction, const at::Tensor& tensor, std::optional<int> peer, int tag,
                         const CallOptions& options) {
  return transfers_->post(weak_from_this(), direction, tensor, peer, tag, options);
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
  work->engine = weak_from_this();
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

bool Engine::wait_for_callbacks(const Origin& origin, std::chrono::steady_clock::time_point deadline) {
  const auto engine = origin.engine.lock();
  return !engine || this_process() != engine->process_ ||
         engine->calls_.wait_for_callbacks(origin.number, deadline);
}

std::shared_ptr<World> Engine::world() {
  const std::lock_guard lock(world_mutex_);
  require(world_ != nullptr, "the process group has been destroyed");
  return world_;
}

std::optional<Error> Engine::failure() {
  std::optional<Error> of_calls = calls_.failure();
  return of_calls ? of_calls : transfers_->failure();
}

void Engine::abort(const Abort& how) {
  calls_.abort(how);
  transfers_->abort(how);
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
  if (TorchWork::in_callback() || SignalWindow::interrupts(this)) {
    // The operation that this thread is inside has to finish first.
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
