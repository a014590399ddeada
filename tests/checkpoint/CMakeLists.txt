# A test on a device exists three times: Cpu/... and Emulated/... run anywhere, and Gpu/... needs hardware.
collectives_add_program(checkpoint_tests erasure_test.cc)
set_target_properties(checkpoint_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(checkpoint_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(checkpoint_tests PRIVATE -O1)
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
