// How a TorchBackend gets other members: by splitting, shrinking and reconfiguring.
#include <unistd.h>

#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend.h"
#include "errors.h"
#include "interpreter.h"

namespace collectives::pytorch {
namespace {

/// torch.distributed.SHRINK_ABORT.
constexpr int shrink_abort = 1;

/// No other backend has it. Handles sort by `rank`, so that a set of them keeps the ranks in their order.
std::string make_handle(int rank) {
  std::random_device random;
  const std::string number = std::to_string(rank);
  return c10::str(TorchBackend::name, ":", std::string(10 - number.size(), '0'), number, ":", ::getpid(), ":",
                  random(), ":", random());
}

}  // namespace

TorchBackend::TorchBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                           std::chrono::milliseconds timeout)
    : c10d::Backend(rank, size),
      place_{rank, size},
      role_(Role::default_group),
      timeout_(timeout),
      store_(std::move(store)),
      handle_(make_handle(rank)) {
  init();
}

c10::intrusive_ptr<TorchBackend> TorchBackend::subgroup(const std::vector<int>& ranks,
                                                        const std::string& group_name,
                                                        std::chrono::milliseconds timeout, Role role) const {
  std::vector<int> members;
  for (const int rank : ranks) {
    require(rank >= 0 && rank < size_, "a rank of the new group is ", rank, ", but must be from 0 to ",
            size_ - 1);
    members.push_back(engine().ranks()[rank]);
  }
  const GlobalRanks names =
      role == Role::default_group ? GlobalRanks::of_default_group(members) : engine().global_ranks();
  return c10::make_intrusive<TorchBackend>(
      engine().world()->form(members, group_name, library_timeout(timeout), names), timeout, role);
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& opts) {
  if (std::ranges::count(ranks, rank_) == 0) return {};
  return subgroup(ranks, opts->group_name, opts->timeout);
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::shrink(const std::vector<std::int64_t>& ranks_to_exclude,
                                                       int flags, const c10::intrusive_ptr<Options>& opts) {
  const WithoutGil released;
  if ((flags & shrink_abort) != 0) engine().abort(passing_on(engine().failure(), "it is in shrink_group()"));
  std::vector<int> kept;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::count(ranks_to_exclude, rank) == 0) kept.push_back(rank);
  }
  const std::string group_name = role_ == Role::default_group ? "world" : getGroupUid();
  return subgroup(kept, group_name, opts ? opts->timeout : timeout_.load(), role_);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
c10d::ReconfigureHandle TorchBackend::get_reconfigure_handle() const {
  require(!handle_.empty(), "reconfigure() needs init_process_group(..., enable_reconfigure=True)");
  return handle_;
}

TorchBackend::Result TorchBackend::reconfigure(const c10d::ReconfigureOptions& opts) {
  const WithoutGil released;
  const auto listed = [](const auto& some) { return std::vector<std::string>(some.begin(), some.end()); };
  std::vector<std::string> handles = std::visit(listed, opts.handles);
  std::vector<std::string> sorted = handles;
  std::ranges::sort(sorted);
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) handles = sorted;
  require(std::ranges::adjacent_find(sorted) == sorted.end(), "reconfigure() was given a handle twice");
  for (const std::string& handle : handles)
    require(handle.starts_with(c10::str(name, ":")), "\"", handle, "\" is no handle of this backend");
  const auto own = std::ranges::find(handles, get_reconfigure_handle());
  require(own != handles.end(), "this rank's handle is not among those given to reconfigure()");

  if (const std::shared_ptr<Engine> old = std::exchange(engine_, nullptr)) {
    // An abort would also reach a rank that is still finishing a call which this one has finished.
    if (old->busy()) old->abort(passing_on(old->failure(), "it is in reconfigure()"));
    old->close(Engine::short_deadline());
  }
  const auto rank = static_cast<int>(own - handles.begin());
  const auto size = static_cast<int>(handles.size());
  const auto store = c10::make_intrusive<c10d::PrefixStore>(c10::str("reconfigure/", opts.uuid), store_);
  const auto world =
      World::join(store, rank, size, {}, "world", library_timeout(opts.timeout.value_or(timeout_)));
  engine_ = world->form(world->root().ranks(), "world", library_timeout(opts.timeout.value_or(timeout_)), {});
  place_ = {rank_ = rank, size_ = size};
  sequence_ = 0;
  auto work = c10::make_intrusive<TorchWork>(rank, c10d::OpType::UNKNOWN, nullptr, Lists());
  work->complete(nullptr);
  return work;
}
#endif

}  // namespace collectives::pytorch
