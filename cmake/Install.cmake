# What `cmake --install` and `cpack` deliver.

include(CMakePackageConfigHelpers)
include("${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake")

# Builds just what is installed.
add_custom_target(collectives_installed)

set(gpu_helpers collectives_cuda)
if(TARGET collectives_kernels)
  set(gpu_helpers collectives_kernels)
endif()
collectives_install_library(collectives "${PROJECT_DESCRIPTION}")
collectives_install_library(compute "The operations of a transformer layer, on a CPU or a GPU" HELPERS ${gpu_helpers})
collectives_install_library(pipeline "Pipeline parallelism and its planner" HELPERS collectives_cuda)
collectives_install_library(checkpoint "Erasure-coded checkpoints" HELPERS ${gpu_helpers})
collectives_install_library(testing "GoogleTest tests that run in several processes" HELPERS collectives_launch)
collectives_write_version_scripts()

install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/collectives" TYPE INCLUDE)
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" TYPE DOC)
if(COLLECTIVES_BUILD_TOOLS)
  # They hold their own copy of the library, as in the build tree, and so run from anywhere.
  install(TARGETS allreduce_bench collectives_cli)
  add_dependencies(collectives_installed allreduce_bench collectives_cli)
endif()
if(TARGET blob_encoder)
  install(TARGETS blob_encoder)
  add_dependencies(collectives_installed blob_encoder)
endif()

get_property(components GLOBAL PROPERTY COLLECTIVES_INSTALLED_COMPONENTS)
set(config "${PROJECT_BINARY_DIR}/package/collectives-config")
configure_file("${CMAKE_CURRENT_LIST_DIR}/collectives-config.cmake.in" "${config}.cmake" @ONLY)
# A program's source keeps working with later versions, though its binary may not.
write_basic_package_version_file("${config}-version.cmake" COMPATIBILITY SameMajorVersion)
install(FILES "${config}.cmake" "${config}-version.cmake" DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/collectives")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The collectives project")
  set(CPACK_PACKAGE_DESCRIPTION "The C++20 libraries with their headers, and the programs.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  # Gloo is loaded at run time, where dpkg-shlibdeps does not see it.
  if(collectives_gloo_is_shared)
    set(CPACK_DEBIAN_PACKAGE_DEPENDS libgloo0)
  endif()
  # Without it the package would not have ldconfig run.
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  # Loaded at run time, to download a model.
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ca-certificates, libcurl4")
  # NVIDIA's libraries are loaded too, but apt installs what is recommended, and would bring a driver to every machine.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libcuda1, libfabric1, libgtest-dev, libnccl2")
  include(CPack)
endif()
