cmake_minimum_required(VERSION 3.25)
# pip sets SKBUILD, but so it does for another package that adds this project.
if(SKBUILD AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(collectives_builds_wheel ON)
  include(python/Requirements.cmake)
  collectives_require_compiler()
endif()
project(collectives VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Process groups and collective communication for ML frameworks")

option(COLLECTIVES_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(COLLECTIVES_BUILD_TOOLS "Build the programs and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(COLLECTIVES_BUILD_BLOB_ENCODER "Build blob_encoder with the other programs" ON)
option(COLLECTIVES_INSTALL "Build the shared libraries, and offer to install them" ${PROJECT_IS_TOP_LEVEL})
option(COLLECTIVES_WERROR "Treat compiler warnings as errors" OFF)
set(COLLECTIVES_SANITIZE "" CACHE STRING "The value of -fsanitize, such as address,undefined")

if(COLLECTIVES_BUILD_TESTS AND NOT COLLECTIVES_BUILD_TOOLS)
  message(FATAL_ERROR "The tests run the programs. Turn COLLECTIVES_BUILD_TOOLS on, or COLLECTIVES_BUILD_TESTS off.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set_property(CACHE CMAKE_BUILD_TYPE PROPERTY VALUE Release)
endif()

# Most of the time to compile or lint a file goes on its headers, so a target's files are taken together.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
endif()

include(cmake/Targets.cmake)
if(collectives_builds_wheel)
  collectives_require_packages()
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3.0 REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
collectives_find(fmt fmt::fmt)
include(cmake/Gloo.cmake)
collectives_find(hwy hwy::hwy)
collectives_find(nlohmann_json nlohmann_json::nlohmann_json)

# Each folder uses only those before it.
foreach(layer base call cuda net bootstrap control channels algorithms backends groups experts c_api launch)
  add_subdirectory(src/${layer})
endforeach()

add_library(collectives INTERFACE)
add_library(collectives::collectives ALIAS collectives)
target_link_libraries(collectives INTERFACE collectives_groups collectives_experts collectives_c_api collectives_launch)

collectives_add_component(compute FOLDERS src/compute)
collectives_add_component(pipeline FOLDERS src/pipeline src/planner NEEDS simdjson ZLIB)
collectives_add_component(checkpoint FOLDERS src/checkpoint NEEDS libisal)

if(COLLECTIVES_BUILD_TOOLS)
  collectives_find(CLI11 CLI11::CLI11)
  add_subdirectory(tools)
  add_subdirectory(apps/generate)
  if(COLLECTIVES_BUILD_BLOB_ENCODER)
    add_subdirectory(apps/blob_encoder)
  endif()
  add_subdirectory(bench)
elseif(collectives_builds_wheel)
  add_subdirectory(tools)
  add_subdirectory(python)
endif()

# The harness is for users' tests too, so it exists wherever GoogleTest does.
if(NOT TARGET GTest::gtest)
  find_package(GTest CONFIG QUIET)
endif()
if(TARGET GTest::gtest)
  add_subdirectory(src/testing EXCLUDE_FROM_ALL)
endif()

if(COLLECTIVES_INSTALL)
  include(cmake/Install.cmake)
endif()

if(COLLECTIVES_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
  include(GoogleTest)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
