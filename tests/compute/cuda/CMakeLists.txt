if(TARGET collectives_kernels AND TARGET gpu_stand_in)
  find_package(Boost CONFIG QUIET OPTIONAL_COMPONENTS context)
endif()
if(NOT TARGET collectives_kernels OR NOT TARGET gpu_stand_in OR NOT TARGET Boost::context)
  add_test(NAME Gpu.KernelTestsNeedTheirTools
           COMMAND sh -c "echo 'nvcc, the headers of CUDA and NCCL, or Boost.Context was not found'; exit 77")
  set_tests_properties(Gpu.KernelTestsNeedTheirTools PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
  return()
endif()

# The stand-in, with kernels and cuBLAS. A process gets it by having gpu_emulation's folder as its
# LD_LIBRARY_PATH. Another folder adds its kernels with target_sources() and a file like emulated_kernels.cc.
set(emulation_folder "${CMAKE_CURRENT_BINARY_DIR}/emulation")
add_library(gpu_emulation SHARED
  emulated_kernels.cc emulation/blocks.cc emulation/cublas.cc emulation/instructions.cc emulation/runtime.cc)
collectives_configure(gpu_emulation)
set_target_properties(gpu_emulation PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${emulation_folder}")
target_include_directories(gpu_emulation PRIVATE "${PROJECT_SOURCE_DIR}/tests")
# Kernels read floats in fours and unroll their loops, in nvcc's dialect.
target_compile_options(gpu_emulation PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
# These are not under test, check their own bounds, and would take most of a sanitized run's time.
set_source_files_properties(emulation/blocks.cc emulation/cublas.cc emulation/instructions.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_link_libraries(gpu_emulation PRIVATE gpu_stand_in Boost::context)
# In every release so far, cuBLAS has the runtime's major version.
file(STRINGS "${COLLECTIVES_CUDA_INCLUDE_DIR}/cublas_api.h" major REGEX "^#define CUBLAS_VER_MAJOR ")
string(REGEX MATCH "[0-9]+" major "${major}")
foreach(name libcuda.so.1 libcudart.so.${major} libcublas.so.${major} libnccl.so.2)
  add_custom_command(TARGET gpu_emulation POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:gpu_emulation> "${emulation_folder}/${name}")
endforeach()

target_sources(gpu_emulation PRIVATE ../../gpu/emulated_row_kernels.cc)
set_target_properties(gpu_tests PROPERTIES EMULATION_FOLDER "${emulation_folder}")
add_dependencies(gpu_tests gpu_emulation)

# Each test exists twice: Emulated/... runs anywhere, and Gpu/... needs hardware.
collectives_add_program(cuda_compute_tests attention_test.cc engine_test.cc quantized_test.cc)
set_target_properties(cuda_compute_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_include_directories(cuda_compute_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(cuda_compute_tests PRIVATE ${collectives_test_optimisation})
target_link_libraries(cuda_compute_tests PRIVATE
  collectives_compute_suite collectives_compute_cuda collectives_kernels GTest::gtest_main)
add_dependencies(cuda_compute_tests gpu_emulation)
gtest_discover_tests(cuda_compute_tests TEST_FILTER "Emulated/*" DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 300 LABELS stand-in
                     ENVIRONMENT "LD_LIBRARY_PATH=${emulation_folder}")
gtest_discover_tests(cuda_compute_tests TEST_FILTER "Gpu/*" DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     NO_PRETTY_VALUES PROPERTIES TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)
