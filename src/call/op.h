// A call as a plain value, and the part of it that ranks must agree on.
#pragma once

#include <collectives/buffer.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

namespace collectives::detail {

enum class OpKind : std::uint8_t {
  // Collectives, which are numbered.
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  broadcast,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v,
  barrier,
  allocate_shared,
  launch,            // the second step of a collective on NCCL, under the same number
  gradient_buckets,  // only names a constructor that was refused
  token_exchange,    // likewise
  dispatch,
  combine,
  grow,
  split_group,
  // Other calls that can wait.
  send,
  recv,
  exchange,
  async,
  synchronize,
  new_group,
  shrink,
  repair,
  share_with,
  // Tasks of several calls.
  form_group,
  between_calls,
};

std::string_view to_string(OpKind kind) noexcept;

constexpr bool is_collective(OpKind kind) { return kind <= OpKind::split_group; }
constexpr bool is_transfer(OpKind kind) { return kind >= OpKind::send && kind <= OpKind::exchange; }
constexpr bool is_reduction(OpKind kind) { return kind <= OpKind::reduce_scatter_v; }
/// These start with an all_gather of what each rank brings, under their own name.
constexpr bool starts_with_all_gather(OpKind kind) {
  return kind >= OpKind::dispatch && kind <= OpKind::split_group;
}
constexpr bool has_root(OpKind kind) {
  return kind == OpKind::reduce || kind == OpKind::broadcast || kind == OpKind::gather ||
         kind == OpKind::scatter;
}

/// A collective call. Once validated, a buffer that this rank has no use for is empty: `in` away from
/// the root of a broadcast or scatter, and `out` at the root of a broadcast or away from that of a
/// reduce or gather.
struct Op {
  OpKind kind = OpKind::barrier;
  ConstBuffer in{};
  Buffer out{};
  ReduceOp reduction = ReduceOp::sum;
  int root = 0;
  std::span<const std::size_t> in_counts{};
  std::span<const std::size_t> out_counts{};
  bool quantized = false;
};

/// The peer of a receive that takes any rank's message.
inline constexpr int any_peer = -1;

/// Small enough to share a cache line with an arrival flag and a short message.
struct Signature {
  /// A bit of `reduction`.
  static constexpr std::uint8_t quantized = 0x80;

  /// A collective's number in its group, from 1; a transfer's tag.
  std::uint64_t sequence = 0;
  /// Elements: of one rank's block where there are blocks, and in all where their sizes vary. For
  /// all_to_all_v it is a checksum instead, which adds up to zero over ranks whose counts match.
  std::uint64_t count = 0;
  /// The root, a transfer's peer, or a digest of the counts.
  std::int32_t detail = 0;
  OpKind kind = OpKind::form_group;
  std::uint8_t type = 0;
  std::uint8_t reduction = 0;
  /// Set in a signature that stands for several ranks, if they differ.
  std::uint8_t disputed = 0;

  DataType data_type() const noexcept { return static_cast<DataType>(type); }
  ReduceOp reduce_op() const noexcept { return static_cast<ReduceOp>(reduction & ~quantized); }

  friend bool operator==(const Signature&, const Signature&) = default;
};

/// A copy whose small fields are written as one word, so that reading that word does not stall (see words.h).
inline Signature packed(const Signature& call) noexcept {
  static_assert(std::endian::native == std::endian::little && offsetof(Signature, detail) == 16);
  const std::uint64_t last = std::uint64_t{static_cast<std::uint32_t>(call.detail)} |
                             std::uint64_t{static_cast<std::uint8_t>(call.kind)} << 32 |
                             std::uint64_t{call.type} << 40 | std::uint64_t{call.reduction} << 48 |
                             std::uint64_t{call.disputed} << 56;
  Signature copy{.sequence = call.sequence, .count = call.count};
  std::memcpy(reinterpret_cast<std::byte*>(&copy) + offsetof(Signature, detail), &last, sizeof last);
  return copy;
}

Signature signature_of(const Transfer& transfer) noexcept;

/// "all_reduce(float32 x 4096, sum)".
std::string describe(const Signature& call);
/// "call #12 all_reduce(float32 x 4096, sum)". Only collectives have a number.
std::string describe_numbered(const Signature& call);

}  // namespace collectives::detail
