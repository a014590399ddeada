collectives_add_layer(collectives_reduce reduce.cc)
target_link_libraries(collectives_reduce PUBLIC collectives_core PRIVATE hwy::hwy)
# A fused multiply-add rounds differently, and only some targets have one.
target_compile_options(collectives_reduce PRIVATE -ffp-contract=off -ftree-vectorize ${collectives_kernel_optimisation})
# Each target costs compile time. The kernels keep vectors in structs, which SVE's cannot be.
target_compile_definitions(collectives_reduce PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
