// How a collective's buffers divide among the ranks.
#pragma once

#include "base/memory.h"
#include "call/op.h"

namespace collectives::detail {

constexpr bool input_has_blocks(OpKind kind) {
  return kind == OpKind::reduce_scatter || kind == OpKind::reduce_scatter_v || kind == OpKind::scatter ||
         kind == OpKind::all_to_all || kind == OpKind::all_to_all_v;
}

constexpr bool output_has_blocks(OpKind kind) {
  return kind == OpKind::all_gather || kind == OpKind::all_gather_v || kind == OpKind::gather ||
         kind == OpKind::all_to_all || kind == OpKind::all_to_all_v || starts_with_all_gather(kind);
}

/// Calls `visit(index, bytes)` for each of a buffer's blocks: by `counts`, or even ones if there are none.
template <class AnyBuffer, class Visit>
void for_each_block(const AnyBuffer& buffer, std::span<const std::size_t> counts, int blocks,
                    const Visit& visit) {
  auto rest = bytes_of(buffer);
  const std::size_t even = rest.size() / static_cast<std::size_t>(blocks);
  for (int index = 0; index < blocks; ++index) {
    const std::size_t length = counts.empty() ? even : counts[index] * size_of(buffer.type());
    visit(index, rest.first(length));
    rest = rest.subspan(length);
  }
}

/// The same transfer, from or to other memory.
inline Transfer relocated(const Transfer& transfer, std::byte* data, Device device) {
  const Buffer buffer(data, transfer.buffer().count(), transfer.buffer().type(), device);
  return transfer.is_send() ? Transfer::send(buffer, transfer.peer(), transfer.tag())
                            : Transfer::recv(buffer, transfer.peer(), transfer.tag());
}

/// Where a receive writes.
inline void* target_of(const Transfer& transfer) { return const_cast<void*>(transfer.buffer().data()); }

}  // namespace collectives::detail
