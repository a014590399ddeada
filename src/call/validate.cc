#include "call/validate.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory_resource>
#include <vector>

#include "base/errors.h"
#include "base/hash.h"
#include "base/names.h"

namespace collectives::detail {
namespace {

/// More than any address space holds, and small enough that sums of sizes cannot overflow.
constexpr std::size_t most_elements = std::size_t{1} << 56;

std::uintptr_t address(const ConstBuffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data()); }

[[noreturn]] void refuse_buffer(std::string_view what, const ConstBuffer& buffer) {
  if (size_of(buffer.type()) == 0) {
    throw_invalid("the type of {} is {}, but must be one of: {}", what, static_cast<int>(buffer.type()),
                  fmt::join(data_type_names, ", "));
  }
  if (buffer.count() > most_elements) {
    throw_invalid("{} has {} elements, but can have at most {}", what, buffer.count(), most_elements);
  }
  if (buffer.data() == nullptr) {
    throw_invalid("{} is null with {} elements, but only an empty buffer may be null", what, buffer.count());
  }
  throw_invalid("{} is at {}, but {} must be aligned to {} bytes", what, buffer.data(),
                to_string(buffer.type()), size_of(buffer.type()));
}

inline void check_buffer(std::string_view what, const ConstBuffer& buffer) {
  const std::size_t element = size_of(buffer.type());
  const bool bad_address = buffer.data() == nullptr || (address(buffer) & (element - 1)) != 0;
  if (element == 0 || buffer.count() > most_elements || (buffer.count() != 0 && bad_address)) {
    refuse_buffer(what, buffer);
  }
}

[[gnu::always_inline]] inline bool overlap(const ConstBuffer& a, const ConstBuffer& b) {
  return a.count() != 0 && b.count() != 0 && address(a) < address(b) + b.size_bytes() &&
         address(b) < address(a) + a.size_bytes();
}

void check_pair(const Op& op) {
  check_buffer("the input", op.in);
  check_buffer("the output", op.out);
  if (op.in.type() != op.out.type()) {
    throw_invalid("the input is {} and the output is {}, but they must have one type",
                  to_string(op.in.type()), to_string(op.out.type()));
  }
  if (op.in.device() != op.out.device()) {
    throw_invalid("the input is in {} and the output is in {}, but they must be in one place",
                  describe_place(op.in), describe_place(op.out));
  }
}

inline void check_count(std::string_view what, const ConstBuffer& buffer, std::size_t wanted,
                        std::string_view why) {
  if (buffer.count() != wanted) {
    throw_invalid("{} has {} elements, but must have {} ({})", what, buffer.count(), wanted, why);
  }
}

[[noreturn]] void refuse_overlap(const ConstBuffer& whole, const ConstBuffer& part, std::size_t offset) {
  throw_invalid(
      "the input and the output overlap, starting {} bytes apart, but in-place use needs them to start {} "
      "bytes apart",
      static_cast<std::intptr_t>(address(part) - address(whole)), offset * size_of(whole.type()));
}

/// In-place use: `part` may start `offset` elements into `whole`.
inline void check_in_place(const ConstBuffer& whole, const ConstBuffer& part, std::size_t offset) {
  if (address(part) != address(whole) + offset * size_of(whole.type()) && overlap(whole, part))
    refuse_overlap(whole, part, offset);
}

void check_apart(const Op& op) {
  if (overlap(op.in, op.out)) {
    throw_invalid("the input at {} and the output at {} overlap, but this operation cannot work in place",
                  op.in.data(), op.out.data());
  }
}

struct Named {
  std::string_view name;
  const ConstBuffer& buffer;
};

void check_blocks(Named whole, Named part, int rank, int size) {
  std::size_t total = 0;
  if (__builtin_mul_overflow(part.buffer.count(), static_cast<std::size_t>(size), &total)) total = SIZE_MAX;
  check_count(whole.name, whole.buffer, total, "one block for each rank");
  check_in_place(whole.buffer, part.buffer, part.buffer.count() * static_cast<std::size_t>(rank));
}

void check_counts(Named whole, std::span<const std::size_t> counts, int size) {
  if (counts.size() != static_cast<std::size_t>(size)) {
    throw_invalid("{} has {} counts, but must have {} (one for each rank)", whole.name, counts.size(), size);
  }
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    if (__builtin_add_overflow(total, count, &total)) {
      throw_invalid("a count of {} is {}, but can be at most {}", whole.name, std::ranges::max(counts),
                    most_elements);
    }
  }
  check_count(whole.name, whole.buffer, total, "the sum of its counts");
}

/// Returns a digest of the counts.
std::int32_t check_varying_blocks(Named whole, Named part, std::span<const std::size_t> counts, int rank,
                                  int size) {
  check_counts(whole, counts, size);
  check_count(part.name, part.buffer, counts[rank], "this rank's count");
  std::size_t offset = 0;
  for (int before = 0; before < rank; ++before) offset += counts[before];
  check_in_place(whole.buffer, part.buffer, offset);
  std::uint64_t digest = 0;
  for (const std::size_t count : counts) digest = mix(digest, count);
  return static_cast<std::int32_t>(digest);
}

/// Each pair's count is added by its sender and taken away by its receiver.
std::uint64_t balance(const Op& op, int rank, int size) {
  std::uint64_t sum = 0;
  for (int peer = 0; peer < size; ++peer) {
    sum += mix(mix(mix(0, rank), peer), op.in_counts[peer]);
    sum -= mix(mix(mix(0, peer), rank), op.out_counts[peer]);
  }
  return sum;
}

void check_reduction(ReduceOp reduction, DataType type) {
  if (static_cast<std::size_t>(reduction) >= reduce_op_names.size()) {
    throw_invalid("the reduction is {}, but must be one of: {}", static_cast<int>(reduction),
                  fmt::join(reduce_op_names, ", "));
  }
  if (is_bitwise(reduction) && is_floating(type)) {
    throw_invalid("{} needs integers, but the type is {}, which allows sum, product, min, max and avg",
                  to_string(reduction), to_string(type));
  }
}

void check_quantized(ReduceOp reduction, DataType type) {
  if (is_training_float(type) && (reduction == ReduceOp::sum || reduction == ReduceOp::avg)) return;
  throw_invalid(
      "the reduction is {} of {}, but a quantized one must be sum or avg of float32, float16 or bfloat16",
      to_string(reduction), to_string(type));
}

void drop_unused(Op& op, bool at_root) {
  const bool root_gives = op.kind == OpKind::broadcast || op.kind == OpKind::scatter;
  if (!at_root && root_gives) {
    op.in = ConstBuffer(nullptr, 0, op.out.type(), op.out.device());
  } else if (!at_root || op.kind == OpKind::broadcast) {
    op.out = Buffer(nullptr, 0, op.in.type(), op.in.device());
  }
}

}  // namespace

Signature validate(Op& op, int rank, int size) {
  Signature call{.kind = op.kind};
  if (op.kind == OpKind::barrier) return {.kind = OpKind::barrier};
  bool has_both = true;
  if (has_root(op.kind)) {
    validate_rank("the root", op.root, size);
    call.detail = op.root;
    has_both = op.root == rank;
    drop_unused(op, has_both);
  }
  check_pair(op);
  call.type = static_cast<std::uint8_t>(op.in.type());
  call.count = op.in.count();
  if (is_reduction(op.kind)) {
    check_reduction(op.reduction, op.in.type());
    call.reduction = static_cast<std::uint8_t>(op.reduction);
    if (op.quantized) {
      check_quantized(op.reduction, op.in.type());
      call.reduction |= Signature::quantized;
    }
  }
  const Named in{"the input", op.in};
  const Named out{"the output", op.out};
  switch (op.kind) {
    case OpKind::all_reduce:
    case OpKind::reduce:
      if (has_both) check_count(out.name, op.out, op.in.count(), "as many as the input");
      check_in_place(op.in, op.out, 0);
      break;
    case OpKind::broadcast:
      call.count += op.out.count();
      break;
    case OpKind::reduce_scatter:
    case OpKind::scatter:
      if (has_both) check_blocks(in, out, rank, size);
      call.count = op.out.count();
      break;
    case OpKind::reduce_scatter_v:
      call.detail = check_varying_blocks(in, out, op.in_counts, rank, size);
      break;
    case OpKind::all_gather_v:
      call.detail = check_varying_blocks(out, in, op.out_counts, rank, size);
      call.count = op.out.count();
      break;
    case OpKind::all_to_all:
      if (op.in.count() % static_cast<std::size_t>(size) != 0) {
        throw_invalid("the input has {} elements, but must have a multiple of {} (one block for each rank)",
                      op.in.count(), size);
      }
      check_count(out.name, op.out, op.in.count(), "as many as the input");
      check_apart(op);
      call.count /= static_cast<std::size_t>(size);
      break;
    case OpKind::all_to_all_v:
      check_counts(in, op.in_counts, size);
      check_counts(out, op.out_counts, size);
      check_apart(op);
      call.count = balance(op, rank, size);
      break;
    default:  // gather, all_gather, and whatever starts with one
      if (has_both) check_blocks(out, in, rank, size);
  }
  return packed(call);
}

void validate_buffer(std::string_view what, const ConstBuffer& buffer) { check_buffer(what, buffer); }

bool buffers_overlap(const ConstBuffer& one, const ConstBuffer& other) { return overlap(one, other); }

std::string describe_place(const ConstBuffer& buffer) {
  return buffer.device().is_cpu() ? "CPU memory" : fmt::format("CUDA device {}", buffer.device().index());
}

void validate(const Transfer& transfer, int size) {
  validate_rank("the peer", transfer.peer(), size);
  if (transfer.tag() < 0) throw_invalid("the tag is {}, but must be 0 or more", transfer.tag());
  check_buffer("the buffer", transfer.buffer());
}

void validate_together(std::span<const Transfer> transfers, int size) {
  for (const Transfer& transfer : transfers) validate(transfer, size);
  if (transfers.size() < 2) return;
  std::array<std::byte, 256> room;  // so that a few transfers allocate nothing
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::vector<const Transfer*> sorted(&memory);
  sorted.reserve(transfers.size());
  for (const Transfer& transfer : transfers) {
    if (transfer.buffer().count() != 0) sorted.push_back(&transfer);
  }
  std::ranges::sort(sorted, {}, [](const Transfer* transfer) { return address(transfer->buffer()); });
  const auto end_of = [](const Transfer* one) { return address(one->buffer()) + one->buffer().size_bytes(); };
  // Sends may overlap each other. A receive overlaps nothing, so while it lasts it reaches furthest.
  const Transfer* furthest = nullptr;
  for (const Transfer* next : sorted) {
    if (furthest != nullptr && address(next->buffer()) < end_of(furthest) &&
        !(next->is_send() && furthest->is_send())) {
      throw_invalid("transfers {} and {} overlap, but a receive needs memory of its own",
                    std::min(furthest, next) - transfers.data(), std::max(furthest, next) - transfers.data());
    }
    if (furthest == nullptr || end_of(next) > end_of(furthest)) furthest = next;
  }
}

void validate_rank(std::string_view what, int rank, int size) {
  if (rank < 0 || rank >= size) throw_invalid("{} is {}, but must be from 0 to {}", what, rank, size - 1);
}

}  // namespace collectives::detail
