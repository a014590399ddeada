#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace collectives::detail {

/// Gives this thread IEEE arithmetic for a scope: round to nearest, subnormals kept, no traps.
/// Frameworks turn on flush-to-zero thread by thread, which would give ranks different bits.
class DefaultFloatMode {
 public:
  DefaultFloatMode() noexcept : saved_(read()) {
    if (differs()) write((saved_ & ~mode_bits) | default_mode);
  }
  ~DefaultFloatMode() {
    if (differs()) write(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t mode_bits = 0xFFC0;  // MXCSR without its status flags
  static constexpr std::uint64_t default_mode = 0x1F80;
  static std::uint64_t read() noexcept { return _mm_getcsr(); }
  static void write(std::uint64_t value) noexcept { _mm_setcsr(static_cast<unsigned>(value)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t mode_bits = ~std::uint64_t{0};  // FPCR holds no status
  static constexpr std::uint64_t default_mode = 0;
  static std::uint64_t read() noexcept {
    std::uint64_t value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(std::uint64_t value) noexcept { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  static constexpr std::uint64_t mode_bits = 0;
  static constexpr std::uint64_t default_mode = 0;
  static std::uint64_t read() noexcept { return 0; }
  static void write(std::uint64_t /*value*/) noexcept {}
#endif

  bool differs() const noexcept { return (saved_ & mode_bits) != default_mode; }

  std::uint64_t saved_;
};

}  // namespace collectives::detail
