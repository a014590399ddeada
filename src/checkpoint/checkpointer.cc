#include <collectives/checkpoint.h>

#include "base/errors.h"
#include "checkpoint/image.h"
#include "checkpoint/vault.h"

namespace collectives::checkpoint {

Checkpointer::Checkpointer(const GroupCoordinator& group, Losses to_bear)
    : vault_(std::make_unique<detail::Vault>(group, to_bear)) {}

Checkpointer::~Checkpointer() {
  if (vault_->in_forked_child()) detail::abandon(std::move(vault_));
}

void Checkpointer::save(std::uint64_t version, const std::vector<NamedBuffer>& state, Stream stream) {
  vault_->save(version, state, stream, detail::Vault::Return::when_saved);
}

void Checkpointer::save_in_background(std::uint64_t version, const std::vector<NamedBuffer>& state,
                                      Stream stream) {
  vault_->save(version, state, stream, detail::Vault::Return::when_copied);
}

void Checkpointer::wait() { vault_->wait(); }

std::optional<Restored> Checkpointer::restore(const GroupCoordinator& survivors,
                                              const ChooseHeir& choose_heir) {
  return vault_->restore(survivors, choose_heir);
}

std::optional<SavedState> Checkpointer::own_state() const {
  const std::optional<detail::Share> share = vault_->shelf().stored();
  if (!share) return std::nullopt;
  if (digest_of(share->circle(), share->image.bytes()) != share->digests[share->rank]) {
    throw Error(ErrorCode::unavailable,
                fmt::format("this rank's copy of version {} is corrupt", share->version),
                {share->layout->world_ranks()[share->rank]});
  }
  return detail::Image::read(share->version, share->image);
}

Losses Checkpointer::bearable() const { return vault_->layout()->bearable_with(vault_->present()); }

bool Checkpointer::survives(const std::vector<int>& lost_world_ranks) const {
  std::vector<int> present = vault_->present();
  for (const int lost : lost_world_ranks) std::erase(present, lost);
  return vault_->layout()->is_whole_with(present);
}

}  // namespace collectives::checkpoint
