include("${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake")

if(TARGET collectives_kernels)
  collectives_add_layer(collectives_compute_cuda blas.cc cuda_engine.cc operations.cc packing.cc queue.cc uploader.cc)
  collectives_add_kernels(collectives_compute_cuda collectives_compute_kernels kernels.cu)
else()
  collectives_add_layer(collectives_compute_cuda absent.cc)
endif()
target_link_libraries(collectives_compute_cuda PUBLIC collectives_base)
