# Only headers are needed to build. The library is loaded at run time.
option(COLLECTIVES_FABRIC "Build the fabric backend, if libfabric's headers are found" ON)
if(COLLECTIVES_FABRIC)
  find_path(COLLECTIVES_FABRIC_INCLUDE_DIR rdma/fabric.h PATHS /opt/amazon/efa PATH_SUFFIXES include)
  # A compiler with a sysroot of its own, such as conda's, does not see the system's headers.
  if(COLLECTIVES_FABRIC_INCLUDE_DIR)
    include(CheckIncludeFileCXX)
    set(CMAKE_REQUIRED_INCLUDES ${COLLECTIVES_FABRIC_INCLUDE_DIR})
    set(CMAKE_REQUIRED_QUIET ON)
    check_include_file_cxx(rdma/fabric.h COLLECTIVES_FABRIC_COMPILES)
  endif()
endif()

if(COLLECTIVES_FABRIC AND COLLECTIVES_FABRIC_COMPILES)
  # This target exists only where the fabric backend is built, which is how other folders tell.
  add_library(collectives_fabric_headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(collectives_fabric_headers INTERFACE ${COLLECTIVES_FABRIC_INCLUDE_DIR})
  collectives_add_layer(collectives_fabric fabric_channels.cc fabric_endpoint.cc fabric_library.cc fabric_port.cc)
  target_link_libraries(collectives_fabric PRIVATE collectives_fabric_headers)
else()
  message(STATUS "Building without libfabric")
  collectives_add_layer(collectives_fabric absent.cc)
endif()
target_link_libraries(collectives_fabric PUBLIC collectives_message_channel)
