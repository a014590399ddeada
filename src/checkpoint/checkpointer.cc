#include <collectives/checkpoint.h>

#include "base/errors.h"
#include "checkpoint/image.h"
#include "checkpoint/manager.h"
#include "checkpoint/slices.h"

namespace collectives::checkpoint {

Checkpointer::Checkpointer(const GroupCoordinator& group, Losses to_bear)
    : manager_(std::make_unique<detail::CheckpointManager>(group, to_bear)) {}

Checkpointer::~Checkpointer() {
  if (manager_->in_forked_child()) detail::abandon(std::move(manager_));
}

void Checkpointer::save(std::uint64_t version, const std::vector<NamedBuffer>& state, Stream stream) {
  manager_->save(version, state, stream, detail::CheckpointManager::Return::when_saved);
}

void Checkpointer::save_in_background(std::uint64_t version, const std::vector<NamedBuffer>& state,
                                      Stream stream) {
  manager_->save(version, state, stream, detail::CheckpointManager::Return::when_copied);
}

void Checkpointer::reserve(const std::vector<NamedBuffer>& state) { manager_->reserve(state); }

void Checkpointer::wait() { manager_->wait(); }

std::optional<Restored> Checkpointer::restore(const GroupCoordinator& survivors,
                                              const ChooseHeir& choose_heir) {
  return manager_->restore(survivors, choose_heir);
}

void Checkpointer::restore_slice(const Restored& restored, std::string_view name, std::size_t offset,
                                 Buffer out, Stream stream) {
  detail::gather_slice(manager_->idle_group(), restored, name, offset, out, stream);
}

std::optional<SavedState> Checkpointer::own_state() const {
  const std::optional<detail::Share> share = manager_->store().stored();
  if (!share) return std::nullopt;
  if (digest_of(share->parity_group(), share->image.bytes()) != share->digests[share->rank]) {
    throw Error(ErrorCode::unavailable,
                fmt::format("this rank's copy of version {} is corrupt", share->version),
                {share->layout->world_ranks()[share->rank]});
  }
  return detail::Image::read(share->version, share->rank, share->image);
}

Losses Checkpointer::bearable() const { return manager_->layout()->bearable_with(manager_->present()); }

bool Checkpointer::survives(const std::vector<int>& lost_world_ranks) const {
  std::vector<int> present = manager_->present();
  for (const int lost : lost_world_ranks) std::erase(present, lost);
  return manager_->layout()->is_whole_with(present);
}

}  // namespace collectives::checkpoint
