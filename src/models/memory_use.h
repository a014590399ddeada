// What the kernel says about memory. Each figure is 0 if it does not say.
#pragma once

#include <cstddef>

namespace collectives::detail {

/// The most that this program has had resident so far.
std::size_t peak_resident_bytes();
/// What the host could give without swapping.
std::size_t available_memory_bytes();

}  // namespace collectives::detail
