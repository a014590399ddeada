collectives_add_layer(blob_codec
  bn254/bytes.cc bn254/ifma.cc devices/cpu.cc devices/levels.cc devices/progress.cc devices/workers.cc
  codec/batch_job.cc codec/decoder.cc codec/encoder.cc codec/files.cc codec/payload.cc codec/setup.cc codec/shared_work.cc)
set_target_properties(blob_codec PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(blob_codec PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
# Vectors that are made of limbs just written one by one stall the CPU.
target_compile_options(blob_codec PRIVATE -fno-tree-vectorize)
if(COLLECTIVES_SANITIZE)
  # The arithmetic is unusably slow without inlining.
  target_compile_options(blob_codec PRIVATE -O1)
endif()
target_link_libraries(blob_codec PUBLIC collectives::collectives collectives::compute PRIVATE OpenSSL::Crypto)

include("${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake")
if(TARGET collectives_kernels)
  target_sources(blob_codec PRIVATE devices/gpu.cc)
  collectives_add_kernels(blob_codec blob_encoder_kernels devices/kernels.cu -I "${CMAKE_CURRENT_SOURCE_DIR}")
else()
  target_sources(blob_codec PRIVATE devices/gpu_absent.cc)
endif()
set_source_files_properties(devices/gpu.cc devices/gpu_absent.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

collectives_add_program(blob_encoder command/decode.cc command/encode.cc command/main.cc command/options.cc)
target_link_libraries(blob_encoder PRIVATE blob_codec nlohmann_json::nlohmann_json)
