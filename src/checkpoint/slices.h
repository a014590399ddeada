// Restores an array that was saved in slices under a new slicing.
#pragma once

#include <collectives/checkpoint.h>

namespace collectives::detail {

/// See Checkpointer::restore_slice().
void gather_slice(GroupCoordinator& group, const checkpoint::Restored& restored, std::string_view name,
                  std::size_t offset, const Buffer& out, Stream stream);

}  // namespace collectives::detail
