collectives_add_layer(collectives_reduce reduce.cc)
target_link_libraries(collectives_reduce PUBLIC collectives_base PRIVATE hwy::hwy)
# A fused multiply-add rounds differently, and only some targets have one.
target_compile_options(collectives_reduce PRIVATE -ffp-contract=off -ftree-vectorize ${collectives_kernel_optimisation})
target_compile_definitions(collectives_reduce PRIVATE "${collectives_highway_targets}")
