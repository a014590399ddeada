# The project's own CUDA kernels. The target collectives_kernels, which loads and launches them, exists only
# where they can be compiled, which is how other folders tell.
include_guard(GLOBAL)

if(TARGET collectives_cuda_headers)
  find_program(COLLECTIVES_NVCC nvcc HINTS "${COLLECTIVES_CUDA_INCLUDE_DIR}/../bin")
  file(STRINGS "${COLLECTIVES_CUDA_INCLUDE_DIR}/cuda_runtime_api.h" loads_libraries REGEX "cudaLibraryLoadData")
endif()
if(TARGET collectives_cuda_headers AND COLLECTIVES_NVCC AND loads_libraries)
  collectives_add_layer(collectives_kernels "${PROJECT_SOURCE_DIR}/src/cuda/gpu.cc")
  target_link_libraries(collectives_kernels PUBLIC collectives_cuda $<BUILD_INTERFACE:collectives_cuda_headers>)
else()
  message(STATUS "Building without CUDA kernels, which need nvcc 12.8 or later")
endif()

# collectives_add_kernels(target symbol file.cu [flag...]): compiles the file for sm_80, sm_90, sm_100, sm_120 and, as PTX,
# other GPUs, and puts the result in the target as `extern "C" const unsigned char symbol[]`. Every nvcc since 12.8
# knows those four. They are all assembled from the one PTX, so the C++ is compiled only once.
function(collectives_add_kernels target symbol source)
  cmake_path(ABSOLUTE_PATH source)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/${symbol}.fatbin")
  add_custom_command(OUTPUT "${image}" DEPENDS "${source}" DEPFILE "${image}.d"
    COMMAND "${COLLECTIVES_NVCC}" --fatbin -std=c++20 -I "${PROJECT_SOURCE_DIR}/src" ${ARGN}
            -arch=compute_80 -code=sm_80,sm_90,sm_100,sm_120,compute_80 -Wno-deprecated-gpu-targets
            "$<$<BOOL:${COLLECTIVES_WERROR}>:--Werror=all-warnings>" -MD -MF "${image}.d" -o "${image}" "${source}"
    COMMENT "Compiling the kernels of ${target}" COMMAND_EXPAND_LISTS VERBATIM)
  file(CONFIGURE OUTPUT "${image}.cc" @ONLY CONTENT [[
asm(R"(.pushsection .rodata
.balign 16
.globl @symbol@
.hidden @symbol@
@symbol@:
.incbin "@image@"
.popsection)");
]])
  set_source_files_properties("${image}.cc" PROPERTIES OBJECT_DEPENDS "${image}" SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE "${image}" "${image}.cc")
  target_link_libraries(${target} PRIVATE collectives_kernels)
endfunction()
