collectives_add_program(perplexity perplexity.cc)
target_link_libraries(perplexity PRIVATE collectives_models)
collectives_add_program(read_bandwidth read_bandwidth.cc)
target_link_libraries(read_bandwidth PRIVATE collectives_launch)
set_target_properties(perplexity read_bandwidth PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench"
  EXCLUDE_FROM_ALL "$<NOT:$<BOOL:${COLLECTIVES_BUILD_TESTS}>>")
