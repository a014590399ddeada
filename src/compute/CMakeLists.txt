collectives_add_layer(collectives_compute
  checks.cc device.cc matrix.cc quantization.cc task_group.cc cpu/engine.cc cpu/kernels.cc
  cpu/quantized_panels.cc cpu/thread_pool.cc)
add_library(collectives::compute ALIAS collectives_compute)
target_link_libraries(collectives_compute PUBLIC collectives_call PRIVATE collectives_compute_cuda hwy::hwy)
# Only the multiply-adds that the kernels ask for are fused, so that every path to a result rounds alike.
target_compile_options(collectives_compute PRIVATE -ffp-contract=off)
set_source_files_properties(cpu/kernels.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "${collectives_kernel_optimisation}"
  COMPILE_DEFINITIONS "${collectives_highway_targets}")

add_subdirectory(cuda)
