# The shared libraries that are installed. They are linked from the objects of the static layers, which the
# project's own programs and tests use, so nothing is compiled twice.

include(GNUInstallDirs)

# Before 1.0 each minor version has a binary interface of its own.
if(PROJECT_VERSION_MAJOR EQUAL 0)
  set(COLLECTIVES_ABI "0.${PROJECT_VERSION_MINOR}")
else()
  set(COLLECTIVES_ABI "${PROJECT_VERSION_MAJOR}")
endif()

# Follows what `target` links to. `layers_out` gets the layers that no shared library holds yet, `uses_out` the
# components that hold the others, and `links_out` other projects' libraries.
function(collectives_find_contents target layers_out uses_out links_out)
  set(layers "")
  set(uses "")
  set(links "")
  set(queue "${target}")
  while(queue)
    list(POP_FRONT queue item)
    string(REGEX REPLACE "^\\$<(BUILD_INTERFACE|TARGET_OBJECTS):(.*)>$" "\\2" item "${item}")
    # CMake puts such marks around the items that another folder added.
    if(item MATCHES "^::@")
      continue()
    endif()
    set(imported TRUE)
    if(item MATCHES "^collectives" AND TARGET "${item}")
      get_target_property(imported "${item}" IMPORTED)
    endif()
    if(imported)
      list(APPEND links "${item}")
      continue()
    endif()

    get_property(item TARGET "${item}" PROPERTY NAME)
    get_property(type TARGET "${item}" PROPERTY TYPE)
    get_property(holder TARGET "${item}" PROPERTY COLLECTIVES_COMPONENT)
    set(next "")
    if(holder)
      list(APPEND uses "${holder}")
    elseif(type STREQUAL "INTERFACE_LIBRARY")
      get_property(next TARGET "${item}" PROPERTY INTERFACE_LINK_LIBRARIES)
    elseif(NOT item IN_LIST layers)
      list(APPEND layers "${item}")
      get_property(next TARGET "${item}" PROPERTY LINK_LIBRARIES)
      get_property(sources TARGET "${item}" PROPERTY SOURCES)
      list(FILTER sources INCLUDE REGEX "^\\$<TARGET_OBJECTS:")
      list(APPEND next ${sources})
    endif()
    list(APPEND queue ${next})
  endwhile()
  foreach(result layers uses links)
    list(REMOVE_DUPLICATES ${result})
    set(${${result}_out} "${${result}}" PARENT_SCOPE)
  endforeach()
endfunction()

function(collectives_install_pkg_config library description requires)
  file(RELATIVE_PATH to_prefix "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
  string(REGEX REPLACE "/$" "" to_prefix "${to_prefix}")
  set(prefix "\${prefix}")
  cmake_path(APPEND prefix "${CMAKE_INSTALL_INCLUDEDIR}" OUTPUT_VARIABLE includedir)
  cmake_path(APPEND prefix "${CMAKE_INSTALL_LIBDIR}" OUTPUT_VARIABLE libdir)
  string(REPLACE "_" "-" package "${library}")
  string(REPLACE "_" "-" requires "${requires}")
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/collectives.pc.in" "package/${package}.pc" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/package/${package}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()

# collectives_install_library(component description [HELPERS layer...]): installs collectives::<component>, if it is
# built, as a shared library with a pkg-config file. List the components from the lowest up.
#
# No library exports its internals. HELPERS are the layers of lower libraries that this one calls, and it gets a hidden
# copy of them. That is safe because only public types pass between libraries: each copy has its own fork handlers,
# for its own marks and descriptors, and opening CUDA again gives the one that the process has loaded.
function(collectives_install_library component description)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "HELPERS")
  if(NOT TARGET collectives::${component})
    return()
  endif()
  collectives_find_contents(collectives::${component} layers uses links)
  set_property(TARGET ${layers} PROPERTY COLLECTIVES_COMPONENT ${component})
  # Some distributions turn on link-time optimisation for every package. In such objects nm cannot tell a variable
  # from a function, which VersionScripts.cmake needs.
  set_property(TARGET ${layers} PROPERTY INTERPROCEDURAL_OPTIMIZATION OFF)
  string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
  if("${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}}" MATCHES "-flto")
    set_property(TARGET ${layers} APPEND PROPERTY COMPILE_OPTIONS -fno-lto)
  endif()

  set(shared collectives_shared_${component})
  string(REPLACE "collectives_collectives" "collectives" library "collectives_${component}")
  list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_library(${shared} SHARED ${objects})
  set(version_script "${PROJECT_BINARY_DIR}/package/${component}.map")
  set_target_properties(${shared} PROPERTIES
    OUTPUT_NAME ${library} EXPORT_NAME ${component} VERSION ${PROJECT_VERSION} SOVERSION ${COLLECTIVES_ABI}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib" LINKER_LANGUAGE CXX LINK_DEPENDS "${version_script}"
    COLLECTIVES_LAYERS "${layers}")
  set_property(GLOBAL APPEND PROPERTY COLLECTIVES_INSTALLED_COMPONENTS ${component})
  target_compile_features(${shared} INTERFACE cxx_std_20)
  # Calls within a library go straight to their function. It is never unloaded, because its threads may
  # outlive the last handle.
  target_link_options(${shared} PRIVATE
    "LINKER:--version-script=${version_script}" LINKER:--as-needed,-Bsymbolic-functions,-z,nodelete)

  set(requires "")
  foreach(used IN LISTS uses)
    target_link_libraries(${shared} PUBLIC collectives_shared_${used})
    set_property(TARGET ${shared} PROPERTY INSTALL_RPATH "$ORIGIN" ${CMAKE_INSTALL_RPATH})
    get_property(name TARGET collectives_shared_${used} PROPERTY OUTPUT_NAME)
    list(APPEND requires ${name})
  endforeach()
  # GoogleTest keeps its state in globals, so the only copy must be the test program's.
  if(GTest::gtest IN_LIST links)
    list(REMOVE_ITEM links GTest::gtest)
    target_link_libraries(${shared} INTERFACE GTest::gtest)
    list(APPEND requires gtest)
  elseif(NOT COLLECTIVES_SANITIZE)
    target_link_options(${shared} PRIVATE LINKER:--no-undefined)
  endif()
  target_link_libraries(${shared} PRIVATE ${arg_HELPERS} ${links} fmt::fmt)
  if(COLLECTIVES_SANITIZE)
    target_link_options(${shared} PUBLIC -fsanitize=${COLLECTIVES_SANITIZE})
  endif()

  add_dependencies(collectives_installed ${shared})
  install(TARGETS ${shared} EXPORT ${library} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT ${library} NAMESPACE collectives:: FILE ${component}-targets.cmake
          DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/collectives")
  list(JOIN requires " " requires)
  collectives_install_pkg_config(${library} "${description}" "${requires}")
endfunction()

# Has the build write the version scripts of all the libraries above. See VersionScripts.cmake.
function(collectives_write_version_scripts)
  get_property(components GLOBAL PROPERTY COLLECTIVES_INSTALLED_COMPONENTS)
  foreach(component IN LISTS components)
    get_property(layers TARGET collectives_shared_${component} PROPERTY COLLECTIVES_LAYERS)
    list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
    list(APPEND inputs ${layers} ${objects})
    list(JOIN objects "$<SEMICOLON>" objects)
    list(APPEND arguments "-Dobjects_${component}=${objects}")
    list(APPEND scripts "${PROJECT_BINARY_DIR}/package/${component}.map")
    add_dependencies(collectives_shared_${component} collectives_version_scripts)
  endforeach()
  set(writer "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/VersionScripts.cmake")
  add_custom_command(OUTPUT ${scripts} DEPENDS ${inputs} "${writer}"
    COMMAND "${CMAKE_COMMAND}" "-Dnm=${CMAKE_NM}" "-Dcomponents=${components}" ${arguments}
            "-Dnode=COLLECTIVES_${COLLECTIVES_ABI}" "-Dfolder=${PROJECT_BINARY_DIR}/package" -P "${writer}"
    COMMENT "Listing what the shared libraries export" VERBATIM)
  add_custom_target(collectives_version_scripts DEPENDS ${scripts})
endfunction()
