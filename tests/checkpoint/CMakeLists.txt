# A test on a device exists three times: Cpu/... and Emulated/... run anywhere, and Gpu/... needs hardware.
collectives_add_program(checkpoint_tests erasure_test.cc layout_test.cc losses_test.cc newcomers_test.cc saving_test.cc)
set_target_properties(checkpoint_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(checkpoint_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(checkpoint_tests PRIVATE ${collectives_test_optimisation})
target_link_libraries(checkpoint_tests PRIVATE collectives::checkpoint collectives::testing GTest::gtest_main)

set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
gtest_discover_tests(checkpoint_tests TEST_FILTER "-Emulated/*:Gpu/*" ${discovery} PROPERTIES TIMEOUT 300 LABELS multiproc)
gtest_discover_tests(checkpoint_tests TEST_FILTER "Gpu/*" ${discovery} PROPERTIES TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)
if(TARGET gpu_emulation)
  target_sources(gpu_emulation PRIVATE emulated_kernels.cc)
  add_dependencies(checkpoint_tests gpu_emulation)
  gtest_discover_tests(checkpoint_tests TEST_FILTER "Emulated/*" ${discovery} PROPERTIES TIMEOUT 300 LABELS stand-in
                       ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:gpu_emulation>")
endif()

add_test(NAME recovery_bench COMMAND recovery_bench --ranks 4 --per-host 2 --mib 1 --replacements 60)
set_tests_properties(recovery_bench PROPERTIES TIMEOUT 300 LABELS multiproc
  PASS_REGULAR_EXPRESSION "descriptors and threads stay flat" FAIL_REGULAR_EXPRESSION "recovery_bench:")

add_test(NAME checkpoint_bench COMMAND checkpoint_bench --mib 2 --rounds 1)
set_tests_properties(checkpoint_bench PROPERTIES TIMEOUT 300 LABELS multiproc
  PASS_REGULAR_EXPRESSION "CPU / ISA-L.*stall / memcpy: [0-9]" FAIL_REGULAR_EXPRESSION "WRONG|checkpoint_bench:")
