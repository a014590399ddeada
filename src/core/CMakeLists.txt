collectives_add_layer(collectives_core
  completion.cc config.cc errors.cc fd.cc fork.cc log.cc memory.cc op.cc recorder.cc text.cc thread.cc
  tracer.cc types.cc validate.cc wait.cc)
target_link_libraries(collectives_core PUBLIC fmt::fmt Threads::Threads PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(types.cc PROPERTIES COMPILE_DEFINITIONS COLLECTIVES_VERSION="${PROJECT_VERSION}")
