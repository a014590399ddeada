# How the library gets Gloo. libtorch exports another version under the same names, so ours must stay out of a
# program's dynamic symbols, and must not take anything from them.

option(COLLECTIVES_GLOO "Build the gloo backend, if Gloo is found" ON)
if(COLLECTIVES_GLOO AND NOT TARGET gloo)
  find_package(Gloo CONFIG QUIET)
  # A compiler with a sysroot of its own, such as conda's, does not see the system's headers.
  if(TARGET gloo)
    include(CheckIncludeFileCXX)
    block()
      get_target_property(CMAKE_REQUIRED_INCLUDES gloo INTERFACE_INCLUDE_DIRECTORIES)
      set(CMAKE_REQUIRED_QUIET ON)
      check_include_file_cxx(gloo/config.h COLLECTIVES_GLOO_COMPILES)
    endblock()
    if(NOT COLLECTIVES_GLOO_COMPILES)
      set(COLLECTIVES_GLOO OFF)
    endif()
  endif()
endif()

# This target exists only where the gloo backend is built, which is how other folders tell.
if(COLLECTIVES_GLOO AND TARGET gloo)
  add_library(collectives_gloo_headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(collectives_gloo_headers INTERFACE "$<TARGET_PROPERTY:gloo,INTERFACE_INCLUDE_DIRECTORIES>")
  get_property(collectives_gloo_is_shared TARGET gloo PROPERTY TYPE)
  string(COMPARE EQUAL "${collectives_gloo_is_shared}" SHARED_LIBRARY collectives_gloo_is_shared)
else()
  message(STATUS "Building without Gloo")
endif()

# collectives_use_gloo(target SHARED source STATIC source): adds the source that fits the Gloo that was found.
function(collectives_use_gloo target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SHARED;STATIC" "")
  if(collectives_gloo_is_shared)
    # It is loaded at run time, and not linked.
    target_sources(${target} PRIVATE ${arg_SHARED})
    set_property(SOURCE ${arg_SHARED} PROPERTY COMPILE_DEFINITIONS
      COLLECTIVES_GLOO_FOLDER="$<TARGET_FILE_DIR:gloo>" COLLECTIVES_GLOO_SONAME="$<TARGET_SONAME_FILE_NAME:gloo>")
    target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
    add_dependencies(${target} gloo)
  else()
    target_sources(${target} PRIVATE ${arg_STATIC})
    target_link_libraries(${target} PRIVATE gloo)
    # The project that links to this one does not see a target that was imported here.
    set(archive "$<TARGET_FILE:gloo>")
    get_property(is_imported TARGET gloo PROPERTY IMPORTED)
    if(is_imported)
      get_target_property(archive gloo LOCATION)
    endif()
    # The linker would take no member of the archive whose symbols an earlier libtorch has.
    target_link_options(${target} INTERFACE
      "LINKER:--whole-archive,${archive},--no-whole-archive,--exclude-libs,$<PATH:GET_FILENAME,${archive}>")
  endif()
endfunction()
