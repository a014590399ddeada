collectives_add_test(bootstrap_test
  SOURCES join_test.cc placement_test.cc store_state_test.cc store_test.cc
          "${PROJECT_SOURCE_DIR}/tests/fuzz/store_script.cc"
  LIBRARIES collectives_bootstrap)

add_subdirectory("${PROJECT_SOURCE_DIR}/tests/fuzz" "${PROJECT_BINARY_DIR}/tests/fuzz")
