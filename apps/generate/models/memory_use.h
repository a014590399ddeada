#pragma once

#include <cstddef>

namespace collectives::detail {

/// The most that this program has had resident so far, or 0 if the kernel does not say.
std::size_t peak_resident_bytes();

}  // namespace collectives::detail
