if(NOT TARGET collectives_nccl_headers)
  add_test(NAME Gpu.NeedsTheHeadersOfCudaAndNccl COMMAND sh -c "echo 'CUDA or NCCL was not found'; exit 77")
  set_tests_properties(Gpu.NeedsTheHeadersOfCudaAndNccl PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
  return()
endif()

# One library plays the driver, the CUDA runtime and NCCL. Only ranks whose LD_LIBRARY_PATH names its folder load it.
set(stand_in_folder "${CMAKE_CURRENT_BINARY_DIR}/stand-in")
file(STRINGS "${COLLECTIVES_CUDA_INCLUDE_DIR}/cuda_runtime_api.h" cudart_version REGEX "^#define CUDART_VERSION ")
string(REGEX MATCH "[0-9]+" cudart_version "${cudart_version}")
math(EXPR cudart_major "${cudart_version} / 1000")
add_library(gpu_stand_in SHARED stand_in/cuda.cc stand_in/kernels.cc stand_in/nccl.cc)
collectives_configure(gpu_stand_in)
set_target_properties(gpu_stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${stand_in_folder}")
target_include_directories(gpu_stand_in PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(gpu_stand_in PUBLIC collectives_nccl_headers PRIVATE collectives_base)
target_link_options(gpu_stand_in PRIVATE LINKER:--exclude-libs,ALL)
foreach(name libcuda.so.1 libcudart.so.${cudart_major} libnccl.so.2)
  add_custom_command(TARGET gpu_stand_in POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:gpu_stand_in> "${stand_in_folder}/${name}")
endforeach()

collectives_add_test(stand_in_test SOURCES stand_in_test.cc LIBRARIES gpu_stand_in LABELS stand-in)

# Each test exists twice: StandIn... runs anywhere, and Gpu/... needs hardware.
collectives_add_program(gpu_tests agreement_test.cc conformance_test.cc faults_test.cc groups_test.cc
                        streams_test.cc ../faults/stage.cc)
set_target_properties(gpu_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(gpu_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(gpu_tests PRIVATE ${collectives_test_optimisation})
target_compile_definitions(gpu_tests PRIVATE STAND_IN_FOLDER="${stand_in_folder}"
                           EMULATION_FOLDER="$<TARGET_PROPERTY:EMULATION_FOLDER>")
target_link_libraries(gpu_tests PRIVATE collectives_conformance collectives_cuda_headers GTest::gmock GTest::gtest_main)
add_dependencies(gpu_tests gpu_stand_in)
gtest_discover_tests(gpu_tests TEST_FILTER "StandIn*" DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 300 LABELS stand-in)
gtest_discover_tests(gpu_tests TEST_FILTER "Gpu/*" DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)

add_test(NAME StandInBench.ChecksEveryCollectiveAndTimesBareCalls
         COMMAND allreduce_bench --backend nccl --ranks 3 --bare --collective all -o avg -b 1K -e 1K -n 2)
set_tests_properties(StandInBench.ChecksEveryCollectiveAndTimesBareCalls PROPERTIES
  ENVIRONMENT "LD_LIBRARY_PATH=${stand_in_folder};NCCL_SOCKET_IFNAME=lo" TIMEOUT 300 LABELS stand-in
  PASS_REGULAR_EXPRESSION "sendrecv.*non-blocking.*barrier" FAIL_REGULAR_EXPRESSION "FAILED|allreduce_bench:")
