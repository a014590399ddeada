// The checks that one rank can make alone. Each throws invalid_argument naming the value and what is
// allowed.
#pragma once

#include "base/clock.h"
#include "base/timeout.h"
#include "call/op.h"

namespace collectives::detail {

/// Empties the buffers that this rank has no use for, and returns the signature, not yet numbered.
Signature validate(Op& op, int rank, int size);

void validate(const Transfer& transfer, int size);
/// Also refuses a receive that overlaps another transfer.
void validate_together(std::span<const Transfer> transfers, int size);

void validate_rank(std::string_view what, int rank, int size);

/// `what` is, say, "the input".
void validate_buffer(std::string_view what, const ConstBuffer& buffer);
bool buffers_overlap(const ConstBuffer& one, const ConstBuffer& other);
/// "CPU memory" or "CUDA device 1".
std::string describe_place(const ConstBuffer& buffer);

}  // namespace collectives::detail
