# Makes the build folder look like an installed package to a Python that has it on PYTHONPATH.

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/collectives" collectives/*.py)
file(GLOB_RECURSE copies RELATIVE "${package}" "${package}/*.py")
foreach(file IN LISTS copies)
  if(NOT file IN_LIST modules)
    file(REMOVE "${package}/${file}")
  endif()
endforeach()
foreach(file IN LISTS modules)
  configure_file("collectives/${file}" "${package}/${file}" COPYONLY)
endforeach()

set(metadata "${CMAKE_CURRENT_BINARY_DIR}/collectives.dist-info")
file(CONFIGURE OUTPUT "${metadata}/METADATA" CONTENT
     "Metadata-Version: 2.1\nName: collectives\nVersion: ${PROJECT_VERSION}\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS list_entry_points.py ../pyproject.toml)
execute_process(
  COMMAND "${torch_python}" "${CMAKE_CURRENT_SOURCE_DIR}/list_entry_points.py"
  OUTPUT_FILE "${metadata}/entry_points.txt" COMMAND_ERROR_IS_FATAL ANY)
