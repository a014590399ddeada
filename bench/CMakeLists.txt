collectives_add_layer(bench_workload workload/case.cc workload/pattern.cc)
# Not an include directory, because the script named compare would hide the standard <compare>.
target_compile_options(bench_workload PUBLIC "-iquote${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(bench_workload PUBLIC collectives_call)

collectives_add_layer(bench_sweep sweep/options.cc sweep/report.cc sweep/sweep.cc)
target_link_libraries(bench_sweep PUBLIC bench_workload collectives::collectives PRIVATE CLI11::CLI11)

if(TARGET collectives_nccl_headers)
  target_sources(bench_sweep PRIVATE sweep/gpu_platform.cc)
  target_link_libraries(bench_sweep PRIVATE collectives_nccl_headers)
else()
  target_sources(bench_sweep PRIVATE sweep/gpu_absent.cc)
endif()

collectives_add_program(allreduce_bench sweep/main.cc)
target_link_libraries(allreduce_bench PRIVATE bench_sweep collectives_launch collectives_bootstrap)

add_subdirectory(compute)
add_subdirectory(training)
add_subdirectory(checkpoint)
add_subdirectory(recovery)
add_subdirectory(pipeline)

# The programs that bench/compare runs. The default build has them only beside the tests.
collectives_add_layer(bench_loop contenders/distance.cc contenders/loop.cc)
target_link_libraries(bench_loop PUBLIC bench_workload)
set_target_properties(bench_loop PROPERTIES EXCLUDE_FROM_ALL ON)

function(add_contender name source)
  collectives_add_program(compare_${name} contenders/${source})
  target_link_libraries(compare_${name} PRIVATE bench_loop ${ARGN})
  set_target_properties(compare_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
    EXCLUDE_FROM_ALL "$<NOT:$<BOOL:${COLLECTIVES_BUILD_TESTS}>>")
endfunction()

add_contender(ours ours.cc collectives::collectives)
add_contender(limits limits.cc collectives::collectives collectives_net OpenSSL::Crypto)
add_contender(probe probe.cc collectives::collectives)
if(TARGET collectives_gloo_headers)
  add_contender(gloo gloo.cc gloo)
endif()

# bench/compare sets these variables from what each MPI's compiler wrapper says. FindMPI can hold only one.
foreach(mpi openmpi mpich intelmpi)
  if(COMPARE_${mpi}_LINK)
    add_contender(${mpi} mpi.cc ${COMPARE_${mpi}_LINK})
    target_include_directories(compare_${mpi} SYSTEM PRIVATE ${COMPARE_${mpi}_INCLUDE})
    target_compile_definitions(compare_${mpi} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
    set_target_properties(compare_${mpi} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()
if(TARGET blob_encoder)
  add_subdirectory(blobs)
endif()
add_subdirectory(generation)
add_subdirectory(scaling)
