#include "compute/cpu/kernels.h"

// Highway compiles what follows, down to HWY_ONCE, once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle)
#include <hwy/highway.h>

#include "compute/cpu/attention-inl.h"
#include "compute/cpu/product-inl.h"
#include "compute/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace collectives::detail::HWY_NAMESPACE {

CpuKernels cpu_kernels() {
  return {.target = hwy::TargetName(HWY_TARGET),
          .multiply = multiply_block,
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

CpuKernels choose_cpu_kernels() { return HWY_DYNAMIC_DISPATCH(cpu_kernels)(); }

}  // namespace collectives::detail
#endif
