# A test on a device exists three times: Cpu/... and Emulated/... run anywhere, and Gpu/... needs hardware.
collectives_add_program(blob_tests command_test.cc devices_test.cc known_setup.cc ranks_test.cc ../launch/process.cc)
set_target_properties(blob_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(blob_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(blob_tests PRIVATE ${collectives_test_optimisation})
target_compile_definitions(blob_tests PRIVATE
  COLLECTIVES_PROGRAM="$<TARGET_FILE:collectives_cli>" BLOB_ENCODER_PROGRAM="$<TARGET_FILE:blob_encoder>")
target_link_libraries(blob_tests PRIVATE blob_codec collectives::testing GTest::gmock GTest::gtest_main)
add_dependencies(blob_tests blob_encoder collectives_cli)

find_package(PkgConfig REQUIRED)
pkg_check_modules(COLLECTIVES_GMP QUIET IMPORTED_TARGET gmpxx)
if(COLLECTIVES_GMP_FOUND)
  target_sources(blob_tests PRIVATE arithmetic_test.cc)
  target_link_libraries(blob_tests PRIVATE PkgConfig::COLLECTIVES_GMP)
else()
  add_test(NAME Bn254.NeedsGmp COMMAND sh -c "echo 'GMP was not found'; exit 77")
  set_tests_properties(Bn254.NeedsGmp PROPERTIES SKIP_RETURN_CODE 77 LABELS blob)
endif()

set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
gtest_discover_tests(blob_tests TEST_FILTER "-Emulated/*:Gpu/*" ${discovery} LABELS blob)
gtest_discover_tests(blob_tests TEST_FILTER "Gpu/*" ${discovery} LABELS gpu RESOURCE_LOCK gpu)
if(TARGET gpu_emulation)
  # Apart from the emulation's other kernels, because it has a folder and definitions of its own.
  add_library(emulated_blob_kernels OBJECT emulated_kernels.cc)
  collectives_configure(emulated_blob_kernels)
  target_include_directories(emulated_blob_kernels PRIVATE
    "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_SOURCE_DIR}/apps/blob_encoder")
  # The test program has inline functions of the same names, which must not stand in for these.
  target_compile_options(emulated_blob_kernels PRIVATE -O1 -fvisibility-inlines-hidden)
  target_link_libraries(emulated_blob_kernels PRIVATE gpu_stand_in)
  target_link_libraries(gpu_emulation PRIVATE emulated_blob_kernels)
  add_dependencies(blob_tests gpu_emulation)
  gtest_discover_tests(blob_tests TEST_FILTER "Emulated/*" ${discovery} LABELS stand-in
                       ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:gpu_emulation>")
endif()
