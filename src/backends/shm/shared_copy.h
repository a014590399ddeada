#pragma once

#include "backends/cpu/tuning.h"
#include "core/memory.h"

namespace collectives::detail {

/// Copies into memory that another core read last. A string move replaces whole cache lines without
/// first fetching them from that core, as vector stores do: on an EPYC that made it 2.5 times as fast. The
/// C library picks it only for longer copies than those that gain here.
inline void copy_to_shared(std::byte* to, Bytes from) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  if (from.size() >= 1 * kib) {
    const std::byte* source = from.data();
    std::size_t count = from.size();
    asm volatile("rep movsb" : "+D"(to), "+S"(source), "+c"(count) : : "memory");
    return;
  }
#endif
  copy_bytes(to, from);
}

}  // namespace collectives::detail
