cmake_minimum_required(VERSION 3.25)
project(collectives VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Process groups and collective communication for ML frameworks")

option(COLLECTIVES_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(COLLECTIVES_WERROR "Treat compiler warnings as errors" OFF)
set(COLLECTIVES_SANITIZE "" CACHE STRING "The value of -fsanitize, such as address,undefined")

include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(Gloo CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_subdirectory(src/core)
add_subdirectory(src/cuda)
add_subdirectory(src/rendezvous)
add_subdirectory(src/rendezvous/control)
add_subdirectory(src/backends)
add_subdirectory(src/groups)
add_subdirectory(src/launch)

add_library(collectives INTERFACE)
add_library(collectives::collectives ALIAS collectives)
target_link_libraries(collectives INTERFACE collectives_groups collectives_launch)

add_subdirectory(src/compute)
add_subdirectory(src/pipeline)
add_subdirectory(src/planner)
add_subdirectory(src/models)
add_subdirectory(src/checkpoint)

add_subdirectory(tools)
add_subdirectory(bench)

# The harness is for users' tests too, so it exists wherever GoogleTest does.
if(NOT TARGET GTest::gtest)
  find_package(GTest CONFIG QUIET)
endif()
if(TARGET GTest::gtest)
  add_subdirectory(src/testing EXCLUDE_FROM_ALL)
endif()

if(COLLECTIVES_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
  include(GoogleTest)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
