add_subdirectory(reduce)

collectives_add_layer(collectives_algorithms
  all_gather.cc all_to_all.cc broadcast.cc clique_reduction.cc gather_scatter.cc quantized_reduction.cc rank_tree.cc recursive_doubling.cc recursive_halving.cc
  staged_reduction.cc temporary_buffer.cc)
target_link_libraries(collectives_algorithms PUBLIC collectives_reduce)
