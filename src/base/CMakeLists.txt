collectives_add_layer(collectives_base
  config.cc errors.cc exit_hook.cc fd.cc fork.cc json.cc limits.cc log.cc memory.cc text.cc thread.cc types.cc
  pages.cc shared_library.cc wait.cc)
# Internal headers include fmt's, and public ones do not, so its flags reach only this project's targets.
target_link_libraries(collectives_base
  INTERFACE $<$<BOOL:$<TARGET_PROPERTY:COLLECTIVES_INTERNAL>>:fmt::fmt>
  PRIVATE fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS}
  PUBLIC Threads::Threads)
set_source_files_properties(types.cc PROPERTIES COMPILE_DEFINITIONS COLLECTIVES_VERSION="${PROJECT_VERSION}")
