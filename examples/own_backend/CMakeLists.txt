# A project of its own, built against the installed package:
#   cmake -S examples/own_backend -B own-build -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build own-build && ctest --test-dir own-build
cmake_minimum_required(VERSION 3.22)
project(own_backend LANGUAGES CXX)

find_package(collectives REQUIRED COMPONENTS testing)
find_package(GTest CONFIG REQUIRED)
enable_testing()

add_executable(own_backend main.cc)
target_link_libraries(own_backend PRIVATE collectives::collectives)

# A package that was built without its programs has no launcher.
find_program(COLLECTIVES_LAUNCHER collectives)
if(COLLECTIVES_LAUNCHER)
  add_test(NAME all_reduce COMMAND ${COLLECTIVES_LAUNCHER} run -n 4 -- $<TARGET_FILE:own_backend>)
  set_tests_properties(all_reduce PROPERTIES PASS_REGULAR_EXPRESSION "^the sum over 4 ranks is 6, by unix\n$" TIMEOUT 120)
endif()

add_executable(conformance_test conformance_test.cc)
target_link_libraries(conformance_test PRIVATE collectives::testing GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(conformance_test NO_PRETTY_VALUES)
