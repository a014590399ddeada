collectives_add_test(pipeline_tests
  SOURCES allocation_test.cc plan_test.cc runner_test.cc schedule_test.cc training_test.cc
  LIBRARIES collectives::pipeline collectives::testing nlohmann_json::nlohmann_json
  LABELS pipeline)

add_test(NAME pipeline_bench COMMAND pipeline_bench --layers 1 --micro-batches 2 --rounds 1)
set_tests_properties(pipeline_bench PROPERTIES TIMEOUT 300 LABELS "pipeline;multiproc"
  PASS_REGULAR_EXPRESSION "gain +[0-9.]+ +[0-9.]+ " FAIL_REGULAR_EXPRESSION "pipeline_bench:")

if(TARGET gpu_tests)
  target_sources(gpu_tests PRIVATE gpu_test.cc)
  target_link_libraries(gpu_tests PRIVATE collectives::pipeline)
endif()
