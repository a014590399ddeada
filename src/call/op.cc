#include "call/op.h"

#include <fmt/core.h>

#include "base/names.h"

namespace collectives::detail {

std::string_view to_string(OpKind kind) noexcept {
  // clang-format off
  static constexpr auto names = std::to_array<std::string_view>({
      "all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v", "broadcast", "all_gather", "all_gather_v",
      "gather", "scatter", "all_to_all", "all_to_all_v", "barrier", "allocate_shared", "launch",
      "GradientBuckets", "TokenExchange", "dispatch", "combine", "grow", "split_group", "send", "recv", "exchange",
      "async", "synchronize", "new_group", "shrink", "repair", "share_with", "forming the group", "between calls"});
  // clang-format on
  return name_in(names, kind);
}

Signature signature_of(const Transfer& transfer) noexcept {
  return packed({.sequence = static_cast<std::uint64_t>(transfer.tag()),
                 .count = transfer.buffer().count(),
                 .detail = transfer.peer(),
                 .kind = transfer.is_send() ? OpKind::send : OpKind::recv,
                 .type = static_cast<std::uint8_t>(transfer.buffer().type())});
}

std::string describe(const Signature& call) {
  const std::string_view name = to_string(call.kind);
  const std::string_view type = to_string(call.data_type());
  if (call.kind >= OpKind::form_group) return std::string(name);
  if (call.kind == OpKind::recv && call.detail == any_peer)
    return fmt::format("recv_any({} x {}, tag {})", type, call.count, call.sequence);
  if (call.kind == OpKind::send || call.kind == OpKind::recv) {
    return fmt::format("{}({} x {}, {} rank {}, tag {})", name, type, call.count,
                       call.kind == OpKind::send ? "to" : "from", call.detail, call.sequence);
  }
  if (call.kind >= OpKind::barrier) return fmt::format("{}()", name);
  if (call.kind == OpKind::all_to_all_v) return fmt::format("{}({})", name, type);
  std::string text = fmt::format("{}({} x {}", name, type, call.count);
  if (is_reduction(call.kind)) text += fmt::format(", {}", to_string(call.reduce_op()));
  if ((call.reduction & Signature::quantized) != 0) text += ", quantized";
  if (has_root(call.kind)) text += fmt::format(", root {}", call.detail);
  return text + ')';
}

std::string describe_numbered(const Signature& call) {
  return is_collective(call.kind) ? fmt::format("call #{} {}", call.sequence, describe(call))
                                  : describe(call);
}

}  // namespace collectives::detail
