# A user's project, which scripts/test-package copies out of the checkout. It is no part of the library's build.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(FETCH_URL)
  include(FetchContent)
  FetchContent_Declare(collectives GIT_REPOSITORY "${FETCH_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(collectives)
  if(NOT TARGET collectives::compute)
    message(FATAL_ERROR "collectives::compute needs no other library, but it is absent")
  endif()
else()
  find_package(collectives 0.1 REQUIRED OPTIONAL_COMPONENTS no_such_part)
  if(collectives_no_such_part_FOUND OR TARGET GTest::gtest)
    message(FATAL_ERROR "find_package brought something that was not there, or not asked for")
  endif()
  find_package(collectives QUIET COMPONENTS no_such_part)
  if(collectives_FOUND)
    message(FATAL_ERROR "find_package succeeded without a component that is required")
  endif()

  find_package(collectives REQUIRED COMPONENTS checkpoint compute pipeline testing)
  add_executable(components components.cc)
  target_link_libraries(components PRIVATE
    collectives::checkpoint collectives::compute collectives::pipeline collectives::testing GTest::gtest_main)
endif()

add_executable(core core.cc)
target_link_libraries(core PRIVATE collectives::collectives)
set_target_properties(core PROPERTIES UNITY_BUILD OFF)

# The same program with libtorch, which exports a Gloo of its own, in both orders.
if(TORCH_PYTHON)
  include("${TORCH_FINDER}")
  collectives_find_torch("${TORCH_PYTHON}")
  # In a conda environment it is a link, and the newer libstdc++ that libtorch needs lies beside the real file.
  # The linker sees only the compiler's.
  list(GET torch_libraries 0 libtorch)
  file(REAL_PATH "${libtorch}" libtorch)
  add_link_options(LINKER:--allow-shlib-undefined)
  add_library(uses_torch OBJECT core.cc torch.cc)
  set_target_properties(uses_torch PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(uses_torch PRIVATE collectives::collectives)
  add_executable(torch_first $<TARGET_OBJECTS:uses_torch>)
  target_link_libraries(torch_first PRIVATE ${libtorch} collectives::collectives)
  add_executable(torch_last $<TARGET_OBJECTS:uses_torch>)
  target_link_libraries(torch_last PRIVATE collectives::collectives ${libtorch})
endif()
