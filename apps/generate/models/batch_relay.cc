#include "models/batch_relay.h"

#include <algorithm>

namespace collectives::detail {

BatchRelay::BatchRelay(const GroupCoordinator& peers, const BatchLimits& limits)
    : peers_(peers), words_(BatchView::list_count * (1 + limits.rows)) {}

void BatchRelay::send(BatchView batch) {
  auto next = words_.begin();
  for (const auto* list : batch.lists()) {
    *next++ = static_cast<std::int32_t>(list->size());
    next = std::ranges::copy(*list, next).out;
  }
  peers_.broadcast(words_, 0);
}

std::optional<BatchView> BatchRelay::receive() {
  peers_.broadcast(words_, 0);
  BatchView batch;
  for (std::span<const std::int32_t> rest = words_; auto* list : batch.lists()) {
    *list = rest.subspan(1, rest.front());
    rest = rest.subspan(1 + list->size());
  }
  return batch.tokens.empty() ? std::nullopt : std::optional(batch);
}

}  // namespace collectives::detail
