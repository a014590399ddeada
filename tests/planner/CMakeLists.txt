collectives_add_test(planner_tests
  SOURCES command_test.cc cost_file_test.cc partition_test.cc simulator_test.cc slow_planner.cc ../launch/process.cc
  LIBRARIES collectives::pipeline
  LABELS planner)
target_compile_definitions(planner_tests PRIVATE COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>")
add_dependencies(planner_tests collectives_cli)

add_subdirectory(analyze)
