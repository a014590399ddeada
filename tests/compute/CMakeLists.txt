# The tests that every device must pass. It is an object library, because nothing refers to a test by name.
add_library(collectives_compute_suite OBJECT
  operands.cc suite_device.cc suite_operations.cc suite_quantized.cc tiny_network.cc)
collectives_configure(collectives_compute_suite)
target_include_directories(collectives_compute_suite PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(collectives_compute_suite PRIVATE -O1)
target_link_libraries(collectives_compute_suite PUBLIC collectives::compute GTest::gtest)

collectives_add_test(compute_test
  SOURCES arguments_test.cc cpu_test.cc
  LIBRARIES collectives_compute_suite collectives_reduce hwy::hwy
  LABELS unit)

collectives_add_program(expand_blocks expand_blocks.cc)
target_include_directories(expand_blocks PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(expand_blocks PRIVATE collectives::compute)
set_target_properties(expand_blocks PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

target_sources(tsan_tests PRIVATE threads_test.cc)
target_link_libraries(tsan_tests PRIVATE collectives::compute)

add_test(NAME compute_bench COMMAND compute_bench --device cpu --model small --only arg_max)
set_tests_properties(compute_bench PROPERTIES PASS_REGULAR_EXPRESSION "small +arg_max +8 +[0-9]")

add_subdirectory(cuda)
