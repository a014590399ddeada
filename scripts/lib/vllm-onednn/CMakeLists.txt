# Stands in for oneDNN's source in vLLM's build, and imports an installed oneDNN instead of compiling one.
find_library(dnnl_library dnnl REQUIRED)
add_library(dnnl SHARED IMPORTED GLOBAL)
set_target_properties(dnnl PROPERTIES IMPORTED_LOCATION "${dnnl_library}"
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}")
