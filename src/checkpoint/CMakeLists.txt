find_package(PkgConfig REQUIRED)
pkg_check_modules(COLLECTIVES_ISAL REQUIRED QUIET IMPORTED_TARGET GLOBAL libisal)

collectives_add_layer(collectives_checkpoint
  checkpointer.cc combination.cc damage.cc erasure.cc image.cc layout.cc manager.cc restore.cc save.cc
  share.cc slices.cc storage.cc stripes.cc)
set_target_properties(collectives_checkpoint PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
add_library(collectives::checkpoint ALIAS collectives_checkpoint)
target_link_libraries(collectives_checkpoint
  PUBLIC collectives_groups
  PRIVATE collectives_compute PkgConfig::COLLECTIVES_ISAL)

include("${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake")
if(TARGET collectives_kernels)
  target_sources(collectives_checkpoint PRIVATE cuda/combiner.cc)
  collectives_add_kernels(collectives_checkpoint collectives_checkpoint_kernels cuda/kernels.cu)
else()
  target_sources(collectives_checkpoint PRIVATE cuda/absent.cc)
endif()
