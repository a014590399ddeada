#include "checkpoint/vault.h"

#include <numeric>

#include "backends/network/hosts.h"
#include "base/errors.h"
#include "base/hash.h"
#include "checkpoint/restore.h"
#include "checkpoint/save.h"
#include "groups/parcel.h"

namespace collectives::detail {
namespace {

Team& team_of(const GroupCoordinator& group) { return Access::cpu_group_of(group).team(); }

std::shared_ptr<const CodeLayout> lay_out(const GroupCoordinator& group, checkpoint::Losses wanted) {
  const Team& team = team_of(group);
  std::vector<int> hosts = Hosts(team).of;
  if (wanted.ranks == checkpoint::Losses::automatic) wanted.ranks = 1;
  if (wanted.hosts == checkpoint::Losses::automatic) {
    wanted.hosts = std::min(wanted.ranks, 1);
    // Containers that count as hosts of their own still fail with their machine.
    std::vector<int> machines(hosts.size());
    for (int rank = 0; rank < team.size(); ++rank) machines[rank] = team.member(rank).machine;
    if (std::ranges::count(machines, machines.front()) != team.size()) hosts = machines;
  }
  return std::make_shared<const CodeLayout>(group.ranks(), hosts, wanted);
}

/// It moves only CPU memory, so it is spared a device group on NCCL.
GroupCoordinator split_off(GroupCoordinator parent) {
  std::vector<int> all(static_cast<std::size_t>(parent.size()));
  std::iota(all.begin(), all.end(), 0);
  return *parent.split_group({all}, {.name = parent.name() + "/checkpoint",
                                     .device_backend = BackendKind::automatic,
                                     .device = Device::cpu()});
}

bool is_running(const std::shared_future<void>& task, Milliseconds after) {
  return task.valid() && task.wait_for(after) != std::future_status::ready;
}

}  // namespace

Vault::Vault(const GroupCoordinator& parent, checkpoint::Losses wanted) : wanted_(wanted), parent_(parent) {
  for (const int count : {wanted.ranks, wanted.hosts}) {
    if (count >= 0 || count == checkpoint::Losses::automatic) continue;
    throw_invalid("the losses to bear are {}, but neither number may be negative", describe_losses(wanted));
  }
  next_layout_ = lay_out(parent, wanted);
  const checkpoint::Losses most = next_layout_->bearable_with(parent.ranks());
  if (most.ranks < wanted.ranks || most.hosts < wanted.hosts) {
    throw_invalid("the losses to bear are {}, but {} can bear only {}", describe_losses(wanted),
                  team_of(parent).label(), describe_losses(most));
  }
}

Vault::~Vault() {
  const std::shared_future<void> last = saving_;
  stop_saving("dropped its Checkpointer during a save");
  try {
    if (last.valid() && !save_was_waited_for_) last.get();
  } catch (const std::exception& error) {
    team_of(parent_).plane()->logger().write(
        LogLevel::error, fmt::format("the last save failed, and nothing waited for it: {}", error.what()));
  }
}

void Vault::save(std::uint64_t version, const std::vector<checkpoint::NamedBuffer>& state, Stream stream,
                 Return when) {
  if (Access::cpu_group_of(parent_).was_shrunk) {
    throw_invalid("{} has been shrunk, so call restore() with the new group before saving",
                  team_of(parent_).label());
  }
  // An offer that is left after a failure may be the only share of a version that others have adopted. Since
  // that failure is thrown again here, nothing takes the offer's place.
  wait();
  const auto image = std::make_shared<const Image>(state, stream);
  if (!group_) group_ = split_off(parent_);
  share_parents_failure();
  if (team_of(*group_).failed()) throw team_of(*group_).error({.kind = OpKind::save_checkpoint});

  finish_or_fail(*group_, OpKind::save_checkpoint, [&] {
    Share share = shelf_.take_spare();
    share.id = mix(team_of(*group_).id(), ++saves_);
    share.version = version;
    share.layout = next_layout_;
    share.rank = group_->rank();
    const Circle& circle = share.circle();
    share.image.prepare(data_shard_bytes(circle, image->size()) * circle.data_shards(), image->device());
    image->download(share.image.bytes());
    // Nothing else starts before the caller is released, because it would take cores and bandwidth from the
    // copy.
    if (when == Return::when_copied) image->write(share.image.bytes(), 0);

    const auto task = std::make_shared<std::packaged_task<void()>>(
        [this, share = std::move(share), unwritten = when == Return::when_saved ? image : nullptr]() mutable {
          finish_or_fail(*group_, OpKind::save_checkpoint,
                         [&] { spread_share(*group_, wanted_, std::move(share), unwritten.get(), shelf_); });
        });
    std::shared_future<void> result = task->get_future();
    saver_.run([task] { (*task)(); });
    saving_ = std::move(result);
    save_was_waited_for_ = false;
  });
  if (when == Return::when_saved) wait();
}

void Vault::wait() {
  Access::cpu_group_of(parent_).refuse_if_forked();
  while (is_running(saving_, ControlPlane::tick_period)) share_parents_failure();
  save_was_waited_for_ = true;
  if (saving_.valid()) saving_.get();
}

std::optional<checkpoint::Restored> Vault::restore(const GroupCoordinator& survivors,
                                                   const checkpoint::ChooseHeir& choose_heir) {
  Access::cpu_group_of(parent_).refuse_if_forked();
  std::shared_ptr<const CodeLayout> layout = lay_out(survivors, wanted_);
  // First, so that no rank is still in a save() that was about to return.
  const GroupCoordinator group = split_off(survivors);
  stop_saving("called restore() during a save");
  parent_ = survivors;
  group_ = group;
  saves_ = 0;
  next_layout_ = std::move(layout);
  return restore_from(shelf_, *group_, choose_heir);
}

std::shared_ptr<const CodeLayout> Vault::layout() const {
  const std::optional<Share> stored = shelf_.stored();
  return stored ? stored->layout : next_layout_;
}

void Vault::share_parents_failure() {
  const GroupPair parent = Access::groups_of(parent_);
  for (Group* group : {parent.cpu.get(), parent.device.get()}) {
    if (const std::optional<Failure> failure = group->team().failure()) team_of(*group_).fail(*failure);
  }
}

void Vault::stop_saving(std::string_view why) noexcept {
  if (is_running(saving_, Milliseconds(0))) {
    share_parents_failure();
    team_of(*group_).fail(team_of(*group_).own_failure(ErrorCode::peer_lost, why));
    saving_.wait();
  }
  saving_ = {};
}

}  // namespace collectives::detail
