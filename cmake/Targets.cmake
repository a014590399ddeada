# How the project's own targets are compiled. Nothing here reaches a project that links to them.

function(collectives_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  target_include_directories(${target}
    PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
    PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor -fno-semantic-interposition
    # GCC 12 reports overlaps that cannot happen inside std::string's operators.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
    # In a unity build it takes every source file for a header.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
    $<$<BOOL:${COLLECTIVES_WERROR}>:-Werror>)
  if(COLLECTIVES_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${COLLECTIVES_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${COLLECTIVES_SANITIZE})
  endif()
endfunction()

# One folder of src/.
function(collectives_add_layer target)
  add_library(${target} STATIC ${ARGN})
  collectives_configure(${target})
endfunction()

function(collectives_add_program target)
  add_executable(${target} ${ARGN})
  collectives_configure(${target})
endfunction()

# collectives_add_test(name SOURCES ... LIBRARIES ... [LABELS ...]): one ctest entry per GoogleTest test.
function(collectives_add_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  collectives_add_program(${target} ${arg_SOURCES})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  # Tests are many and short, so they take longer to optimise than to run.
  target_compile_options(${target} PRIVATE -O1)
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 LABELS "${arg_LABELS}")
endfunction()
