#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "base/memory.h"
#include "channels/tuning.h"

namespace collectives::detail {

inline bool is_amd() noexcept {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/// Copies into memory that another core read last. A string move replaces whole cache lines without
/// first fetching them from that core, as vector stores do: on an EPYC that made it 2.5 times as fast. The
/// C library picks it only for longer copies than those that gain here.
inline void copy_to_shared(std::byte* to, Bytes from) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  if (from.size() >= 3 * cache_line && !slows_string_move(to, from.data())) {
    const std::byte* source = from.data();
    std::size_t count = from.size();
    asm volatile("rep movsb" : "+D"(to), "+S"(source), "+c"(count) : : "memory");
    return;
  }
#endif
  copy_bytes(to, from);
}

/// Spoils shared memory that this rank alone had to read, and that another writes next. It must be whole
/// cache lines, but for the last. An EPYC takes a line from a core that changed it much sooner than from one
/// that only read it: handing over 16 to 64 KiB became 2.5 to 4 times as fast. Other makes have not been
/// measured.
inline void give_back_lines(Bytes read) {
  if (read.size() < least_given_back_bytes || !is_amd()) return;
  volatile std::byte* const lines = const_cast<std::byte*>(read.data());
  for (std::size_t at = 0; at < read.size(); at += cache_line) lines[at] = {};
}

/// Copies to memory that would not stay in the cache anyway, which spares reading its old contents first.
/// Meanwhile it asks for as much of `upcoming`, so that memory is read and written at once. Other threads see
/// the result only after finish_copies_past_cache().
inline void copy_past_cache(std::byte* to, Bytes from, [[maybe_unused]] Bytes upcoming) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  std::size_t at = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % cache_line);
  copy_bytes(to, from.first(at));
  for (; at + cache_line <= from.size(); at += cache_line) {
    if (at < upcoming.size()) __builtin_prefetch(&upcoming[at], 0, 2);
    const auto* source = reinterpret_cast<const __m128i*>(&from[at]);
    auto* target = reinterpret_cast<__m128i*>(to + at);
#pragma GCC unroll 4
    for (std::size_t part = 0; part < 4; ++part)
      _mm_stream_si128(target + part, _mm_loadu_si128(source + part));
  }
  copy_bytes(to + at, from.subspan(at));
#else
  copy_bytes(to, from);
#endif
}

inline void finish_copies_past_cache() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace collectives::detail
