collectives_add_program(blob_bench blob_bench.cc)
target_link_libraries(blob_bench PRIVATE blob_codec)
set_target_properties(blob_bench PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench"
  EXCLUDE_FROM_ALL "$<NOT:$<BOOL:${COLLECTIVES_BUILD_TESTS}>>")
