find_package(ZLIB REQUIRED)

collectives_add_test(analyze_tests
  SOURCES ascend_test.cc command_test.cc memory_test.cc passes_test.cc public_test.cc pytorch_test.cc
          reader_test.cc recorded_test.cc ../../fuzz/trace_script.cc ../../launch/process.cc
  LIBRARIES collectives::pipeline ZLIB::ZLIB
  LABELS planner)
# Optimising them would take longer than they run.
target_compile_options(analyze_tests PRIVATE -O0)
target_compile_definitions(analyze_tests PRIVATE
  COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>" TRACE_SEEDS="${PROJECT_SOURCE_DIR}/tests/fuzz/trace_seeds")
add_dependencies(analyze_tests collectives_cli)
