#include "checkpoint/manager.h"

#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "checkpoint/collective_step.h"
#include "checkpoint/restore.h"
#include "checkpoint/save.h"

namespace collectives::detail {
namespace {

/// How often a rank that waits for a save looks whether its own group has failed.
constexpr Milliseconds parent_check_period(50);
constexpr std::string_view saving_task = "saving a checkpoint";

/// By rank: its host or its machine.
std::vector<int> places_of(const GroupCoordinator& group, int RankInfo::* place) {
  std::vector<int> places(static_cast<std::size_t>(group.size()));
  for (int rank = 0; rank < group.size(); ++rank) places[rank] = group.rank_info(rank).*place;
  return places;
}

/// What counts as each rank's host. Containers that are hosts of their own still fail with their machine.
std::vector<int> failure_domains(const GroupCoordinator& group, checkpoint::Losses wanted) {
  std::vector<int> machines = places_of(group, &RankInfo::machine);
  const bool has_several = std::ranges::count(machines, machines.front()) != group.size();
  return wanted.hosts == checkpoint::Losses::automatic && has_several ? machines
                                                                      : places_of(group, &RankInfo::host);
}

std::shared_ptr<const CodeLayout> lay_out(const GroupCoordinator& group, checkpoint::Losses wanted) {
  const std::vector<int> hosts = failure_domains(group, wanted);
  if (wanted.ranks == checkpoint::Losses::automatic) wanted.ranks = 1;
  if (wanted.hosts == checkpoint::Losses::automatic) wanted.hosts = std::min(wanted.ranks, 1);
  return std::make_shared<const CodeLayout>(group.ranks(), hosts, wanted);
}

/// The checkpoint's group moves only CPU memory, so it gets no NCCL communicator.
GroupCoordinator split_off(GroupCoordinator parent) {
  std::vector<int> all(static_cast<std::size_t>(parent.size()));
  std::iota(all.begin(), all.end(), 0);
  return *parent.split_group({all}, {.name = parent.name() + "/checkpoint",
                                     .device_backend = BackendKind::automatic,
                                     .device = Device::cpu()});
}

template <class Body>
std::shared_future<void> run_on(compute::TaskGroup& thread, Body body) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(body));
  std::shared_future<void> result = task->get_future();
  thread.run([task] { (*task)(); });
  return result;
}

bool is_running(const std::shared_future<void>& task, Milliseconds after) {
  return task.valid() && task.wait_for(after) != std::future_status::ready;
}

}  // namespace

CheckpointManager::CheckpointManager(const GroupCoordinator& parent, checkpoint::Losses wanted)
    : wanted_(wanted), parent_(parent) {
  for (const int count : {wanted.ranks, wanted.hosts}) {
    if (count >= 0 || count == checkpoint::Losses::automatic) continue;
    throw_invalid("the losses to bear are {}, but neither number may be negative", describe_losses(wanted));
  }
  const RankInfo self = parent.rank_info(parent.rank());
  knows_history_ = self.original_rank == self.world_rank;
  next_layout_ = lay_out(parent, wanted);
  const checkpoint::Losses most = next_layout_->bearable_with(parent.ranks());
  if (most.ranks < wanted.ranks || most.hosts < wanted.hosts) {
    throw_invalid("the losses to bear are {}, but group {} can bear only {}", describe_losses(wanted),
                  quote(parent.name()), describe_losses(most));
  }
}

CheckpointManager::~CheckpointManager() {
  const std::shared_future<void> last = saving_;
  stop_saving("dropped its Checkpointer during a save");
  try {
    if (last.valid() && !save_was_waited_for_) last.get();
  } catch (const std::exception& error) {
    parent_.log(LogLevel::error,
                fmt::format("the last save failed, and nothing waited for it: {}", error.what()));
  }
}

void CheckpointManager::save(std::uint64_t version, const std::vector<checkpoint::NamedBuffer>& state,
                             Stream stream, Return when) {
  if (parent_.is_superseded()) {
    throw_invalid(
        "group {} has been shrunk, repaired or grown, so call restore() with the new group before saving",
        quote(parent_.name()));
  }
  // An offer that is left after a failure may be the only share of a version that others have adopted. Since
  // that failure is thrown again here, nothing takes the offer's place.
  wait();
  const auto image = std::make_shared<const Image>(state, stream);
  if (!group_) group_ = split_off(parent_);
  share_parents_failure();
  group_->throw_if_failed();

  collective_step(*group_, saving_task, [&] {
    Share share = store_.take_spare();
    share.version = version;
    share.layout = next_layout_;
    share.rank = group_->rank();
    share.image.prepare(storage_for(*image), image->device());
    image->download(share.image.bytes());
    // Nothing else starts before the caller is released, because it would take cores and bandwidth from the
    // copy.
    if (when == Return::when_copied) image->write(share.image.bytes(), 0);

    saving_ = run_on(saver_, [this, share = std::move(share),
                              unwritten = when == Return::when_saved ? image : nullptr]() mutable {
      collective_step(*group_, saving_task,
                      [&] { encode_share(*group_, wanted_, std::move(share), unwritten.get(), store_); });
    });
    save_was_waited_for_ = false;
    if (when == Return::when_copied) reserve_in_background(*image);
  });
  if (when == Return::when_saved) wait();
}

std::size_t CheckpointManager::storage_for(const Image& image) const {
  const ParityGroup& parity_group = next_layout_->parity_group_of(parent_.rank());
  return data_shard_bytes(parity_group, image.size()) * parity_group.data_shards();
}

void CheckpointManager::reserve(const std::vector<checkpoint::NamedBuffer>& state) {
  refuse_if_forked();
  reserve_in_background(Image(state, {}));
}

// Its error is dropped, since the save that needs the memory meets it again.
void CheckpointManager::reserve_in_background(const Image& image) {
  reserving_ = run_on(saver_, [this, size = storage_for(image), device = image.device()] {
    Share spare = store_.take_spare();
    spare.image.reserve(size, device);
    store_.put_spare(std::move(spare));
  });
}

void CheckpointManager::wait() {
  refuse_if_forked();
  while (is_running(saving_, parent_check_period)) share_parents_failure();
  save_was_waited_for_ = true;
  if (saving_.valid()) saving_.get();
  if (reserving_.valid()) reserving_.wait();
}

GroupCoordinator& CheckpointManager::idle_group() {
  wait();
  if (!group_ || parent_.is_superseded())
    throw_invalid("restore_slice() needs the result of a restore() on the present group");
  return *group_;
}

std::optional<checkpoint::Restored> CheckpointManager::restore(const GroupCoordinator& survivors,
                                                               const checkpoint::ChooseHeir& choose_heir) {
  refuse_if_forked();
  std::shared_ptr<const CodeLayout> layout = lay_out(survivors, wanted_);
  // First, so that no rank is still in a save() that was about to return.
  const GroupCoordinator group = split_off(survivors);
  stop_saving("called restore() during a save");
  parent_ = survivors;
  group_ = group;
  next_layout_ = std::move(layout);
  std::optional<checkpoint::Restored> restored =
      restore_from(store_, *group_, failure_domains(survivors, wanted_), choose_heir);
  if (!restored) refuse_if_nobody_would_know();
  knows_history_ = true;
  return restored;
}

void CheckpointManager::refuse_if_nobody_would_know() {
  std::array<std::uint8_t, 1> any_knows = {knows_history_};
  group_->all_reduce(any_knows, ReduceOp::max);
  knows_history_ = true;
  if (any_knows[0] != 0) return;
  throw_error(ErrorCode::unavailable,
              "cannot restore: every rank of group {} is a replacement, so any checkpoint is lost",
              quote(parent_.name()));
}

std::shared_ptr<const CodeLayout> CheckpointManager::layout() const {
  const std::optional<Share> stored = store_.stored();
  return stored ? stored->layout : next_layout_;
}

void CheckpointManager::share_parents_failure() {
  if (const std::optional<Error> failure = parent_.failure()) group_->fail(*failure);
}

void CheckpointManager::refuse_if_forked() const {
  if (!in_forked_child()) return;
  throw_invalid("group {} belongs to the process that made it, and a forked child cannot use it",
                quote(parent_.name()));
}

void CheckpointManager::stop_saving(std::string_view why) noexcept {
  if (is_running(saving_, Milliseconds(0))) {
    share_parents_failure();
    group_->fail(own_fault(*group_, ErrorCode::peer_lost, why));
    saving_.wait();
  }
  saving_ = {};
}

}  // namespace collectives::detail
