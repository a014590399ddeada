# The manual's examples are compiled from its own text, so that they cannot drift from the library.
set(manual "${PROJECT_SOURCE_DIR}/docs/testing.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${manual}")
file(READ "${manual}" rest)
set(examples "#include <csignal>\n")
while(rest MATCHES "```cpp\n([^`]*)```(.*)")
  string(APPEND examples "${CMAKE_MATCH_1}")
  set(rest "${CMAKE_MATCH_2}")
endwhile()
file(CONFIGURE OUTPUT manual_examples.cc CONTENT "@examples@" @ONLY)

collectives_add_test(groups_tests
  SOURCES coordinator_test.cc embedding_test.cc inspection_test.cc lifetime_test.cc log_test.cc nonblocking_test.cc
          split_test.cc "${CMAKE_CURRENT_BINARY_DIR}/manual_examples.cc"
  LIBRARIES collectives::testing
  LABELS multiproc)

collectives_add_program(sample_job sample_job.cc)
set_target_properties(sample_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_link_libraries(sample_job PRIVATE collectives::collectives)

collectives_add_test(startup_tests
  SOURCES startup_test.cc ../launch/process.cc
  LIBRARIES collectives::testing collectives_test_network
  LABELS launch)
target_compile_definitions(startup_tests PRIVATE
  SAMPLE_JOB="$<TARGET_FILE:sample_job>"
  COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>")
add_dependencies(startup_tests sample_job collectives_cli)

if(TARGET gpu_tests)
  target_sources(gpu_tests PRIVATE cuda_tensors_test.cc)
endif()
