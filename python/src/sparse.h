#pragma once

#include "operations.h"

namespace collectives::pytorch::operations {

/// For tensors in COO layout. Every rank gets every rank's entries and adds them in rank order, so all end
/// with the same coalesced tensor. Several tensors are first added to each other, and all get the result.
Call all_reduce_sparse(const Tensors& tensors, const c10d::ReduceOp& op);

}  // namespace collectives::pytorch::operations
