# Not registered with ctest: its tests fail on purpose, and launch_tests reads the reports.
collectives_add_program(faulty_tests faulty_tests.cc)
set_target_properties(faulty_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_link_libraries(faulty_tests PRIVATE collectives::testing)

collectives_add_program(elastic_job elastic_job.cc)
set_target_properties(elastic_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_link_libraries(elastic_job PRIVATE collectives::collectives collectives_base)

collectives_add_test(launch_tests
  SOURCES container_test.cc harness_failure_test.cc harness_test.cc newcomers_test.cc nodes_test.cc process.cc
          run_test.cc
  LIBRARIES collectives::compute collectives::testing collectives_launch collectives_bootstrap
  LABELS launch)
target_compile_definitions(launch_tests PRIVATE
  ELASTIC_JOB_PROGRAM="$<TARGET_FILE:elastic_job>"
  FAULTY_TESTS_PROGRAM="$<TARGET_FILE:faulty_tests>"
  COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>")
add_dependencies(launch_tests elastic_job faulty_tests collectives_cli)
