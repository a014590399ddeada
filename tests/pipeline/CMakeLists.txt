collectives_add_test(pipeline_tests
  SOURCES allocation_test.cc plan_test.cc runner_test.cc schedule_test.cc training_test.cc
  LIBRARIES collectives::pipeline collectives::testing nlohmann_json::nlohmann_json
  LABELS pipeline)

if(TARGET gpu_tests)
  target_sources(gpu_tests PRIVATE gpu_test.cc)
  target_link_libraries(gpu_tests PRIVATE collectives::pipeline)
endif()
