collectives_add_program(generate_tests
  allocations.cc chat_test.cc command_test.cc decoding_test.cc ending_test.cc generator_test.cc gpu_test.cc
  jinja_test.cc parts_test.cc planning_test.cc recovery_test.cc slow_model.cc startup_test.cc
  tensor_parallel_test.cc transfer_test.cc ../launch/process.cc ../models/mock_hub.cc)
set_target_properties(generate_tests PROPERTIES
  UNITY_BUILD_BATCH_SIZE 0 RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(generate_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
# Optimising GoogleTest and the JSON library would take longer than these tests run.
target_compile_options(generate_tests PRIVATE -O0)
target_compile_definitions(generate_tests PRIVATE COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>"
  COLLECTIVES_JINJA_CASES="${CMAKE_CURRENT_SOURCE_DIR}/jinja_cases.json")
target_link_libraries(generate_tests PRIVATE
  collectives_models collectives_tiny_model collectives::testing GTest::gtest_main nlohmann_json::nlohmann_json)
add_dependencies(generate_tests collectives_cli)

set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
gtest_discover_tests(generate_tests TEST_FILTER "-*GenerateOnGpu*" ${discovery} LABELS generate)
gtest_discover_tests(generate_tests TEST_FILTER "Gpu/*" ${discovery} LABELS gpu RESOURCE_LOCK gpu)
if(TARGET gpu_emulation)
  add_dependencies(generate_tests gpu_emulation)
  get_target_property(emulation_folder gpu_emulation LIBRARY_OUTPUT_DIRECTORY)
  gtest_discover_tests(generate_tests TEST_FILTER "Emulated/*" ${discovery} LABELS stand-in
                       ENVIRONMENT "LD_LIBRARY_PATH=${emulation_folder}")
endif()
