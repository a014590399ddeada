#include "compute/cpu/kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#elif defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>
#endif

// Highway compiles what follows, down to HWY_ONCE, once for each target.
#if defined(__AVX512F__) && !defined(HWY_COMPILE_ALL_ATTAINABLE)
#define HWY_COMPILE_ALL_ATTAINABLE  // choose_cpu_kernels() needs AVX2 even then
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle)
#include <hwy/highway.h>

#include "compute/cpu/attention-inl.h"
#include "compute/cpu/product-inl.h"
#include "compute/cpu/quantized_product-inl.h"
#include "compute/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

/// Null for AVX-512 without VNNI.
decltype(CpuKernels::multiply_quantized) choose_quantized_product(DotInstructions dots) {
  [[maybe_unused]] const bool is_allowed = dots == DotInstructions::where_present;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return is_allowed && __builtin_cpu_supports("avx512vnni") ? multiply_quantized_block<true> : nullptr;
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  // __builtin_cpu_supports() of Clang 16 does not know AVX-VNNI.
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  const bool has_instruction = is_allowed && (leaf[0] & bit_AVXVNNI) != 0;
  return has_instruction ? multiply_quantized_block<true> : multiply_quantized_block<false>;
#elif HWY_ARCH_ARM_A64
  const bool has_instruction = is_allowed && (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return has_instruction ? multiply_quantized_block<true> : multiply_quantized_block<false>;
#else
  return multiply_quantized_block<false>;
#endif
}

CpuKernels cpu_kernels(DotInstructions dots) {
  return {.target = hwy::TargetName(HWY_TARGET),
          .multiply = multiply_block,
          .round_activations = round_activations,
          .multiply_quantized = choose_quantized_product(dots),
          .remember = remember_entry,
          .attend = attend_block,
          .rms_norm = rms_norm_row,
          .turn = turn_pairs,
          .gated_activation = gated_activation_row,
          .arg_max = arg_max_row};
}

}  // namespace collectives::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace collectives::detail {

HWY_EXPORT(cpu_kernels);

CpuKernels choose_cpu_kernels(DotInstructions dots) {
  CpuKernels kernels = HWY_DYNAMIC_DISPATCH(cpu_kernels)(dots);
#if HWY_TARGETS & HWY_AVX3
  if (kernels.multiply_quantized == nullptr)
    kernels.multiply_quantized = N_AVX2::choose_quantized_product(dots);
#endif
  return kernels;
}

}  // namespace collectives::detail
#endif
