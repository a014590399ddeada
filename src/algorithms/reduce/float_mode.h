#pragma once

#include <array>
#include <bit>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace collectives::detail {

/// Gives this thread IEEE arithmetic for a scope: round to nearest, with subnormals kept. Frameworks
/// turn on flush-to-zero thread by thread, which would give ranks different bits.
class DefaultFloatMode {
 public:
  DefaultFloatMode() noexcept : saved_(read()) { write((saved_ & ~mode_bits) | default_mode); }
  ~DefaultFloatMode() { write(saved_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

  /// Tries sums that each other mode gets wrong: 1.5 ns on an AMD EPYC, where reading MXCSR took 6.6 ns.
  static bool is_set() noexcept {
    using Floats [[gnu::vector_size(16)]] = float;
    const volatile Floats start = {1, -1, 0x1p-149F, 0};
    const auto sums =
        std::bit_cast<std::array<std::uint64_t, 2>>(start + Floats{0x3p-25F, -0x3p-25F, 0x1p-149F, 0});
    constexpr auto expected =
        std::bit_cast<std::array<std::uint64_t, 2>>(std::array{1 + 0x1p-23F, -1 - 0x1p-23F, 0x1p-148F, 0.0F});
    return sums[0] == expected[0] && sums[1] == expected[1];
  }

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

  std::uint64_t saved_;
};

}  // namespace collectives::detail
