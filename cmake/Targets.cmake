# How the project's own targets are compiled. Nothing here reaches a project that links to them.

# A project that adds this one may have brought its own copy of a dependency.
macro(collectives_find package target)
  if(NOT TARGET ${target})
    find_package(${package} CONFIG REQUIRED)
  endif()
endmacro()

# collectives_add_component(name FOLDERS ... [NEEDS ...]): a library above collectives::collectives. NEEDS names the
# CMake packages, or pkg-config's lib... modules, that its folders require. A build without the programs leaves the
# library out if one is missing.
function(collectives_add_component name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;NEEDS")
  # The shared libraries are linked in the top folder.
  set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ${COLLECTIVES_INSTALL})
  if(NOT COLLECTIVES_BUILD_TOOLS)
    find_package(PkgConfig QUIET)
    foreach(need IN LISTS arg_NEEDS)
      if(need MATCHES "^lib" AND PKG_CONFIG_FOUND)
        pkg_check_modules(${need} QUIET ${need})
      else()
        find_package(${need} QUIET)
      endif()
      if(NOT ${need}_FOUND)
        message(STATUS "Building without collectives::${name}, because ${need} was not found")
        return()
      endif()
    endforeach()
  endif()
  foreach(folder IN LISTS arg_FOLDERS)
    add_subdirectory(${folder})
  endforeach()
endfunction()

function(collectives_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES
    COLLECTIVES_INTERNAL ON
    CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  target_include_directories(${target}
    PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
    PRIVATE "${PROJECT_SOURCE_DIR}/src")
  # From fmt 12.2, fmt/core.h declares fmt::format only on request.
  target_compile_definitions(${target} PRIVATE FMT_DEPRECATED_HEAVY_CORE)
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
  if(COLLECTIVES_INSTALL)
    # A version script cannot export what the compiler has hidden.
    set_property(TARGET ${target} PROPERTY CXX_VISIBILITY_PRESET)
  endif()
  # Another project builds only the libraries that it links to.
  get_property(type TARGET ${target} PROPERTY TYPE)
  if(NOT PROJECT_IS_TOP_LEVEL AND type MATCHES "^(OBJECT|STATIC)_LIBRARY$")
    set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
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

# Tests are many and short, so they take longer to optimise than to run. With a sanitizer, -O1 takes twice as long to
# compile as -O0.
set(collectives_test_optimisation -O1)
if(COLLECTIVES_SANITIZE)
  set(collectives_test_optimisation -O0)
endif()

# Vector kernels are unusably slow without inlining, so they are optimised even where the sanitizers' presets are not.
set(collectives_kernel_optimisation "")
if(COLLECTIVES_SANITIZE)
  # Tracking the scope of each vector keeps it out of registers, which triples the time to compile.
  set(collectives_kernel_optimisation -O1 -fno-sanitize-address-use-after-scope)
endif()

# Each of Highway's targets costs compile time. The kernels use nothing that the targets beyond AVX3 add, and those
# have the lower bits. They keep vectors in structs and arrays, which SVE's cannot be.
set(collectives_highway_targets
    "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

# collectives_add_test(name SOURCES ... LIBRARIES ... [LABELS ...]): one ctest entry per GoogleTest test.
function(collectives_add_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  collectives_add_program(${target} ${arg_SOURCES})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_compile_options(${target} PRIVATE ${collectives_test_optimisation})
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 LABELS "${arg_LABELS}")
endfunction()
