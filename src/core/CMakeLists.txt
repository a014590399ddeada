collectives_add_layer(collectives_core config.cc errors.cc fd.cc fork.cc log.cc text.cc thread.cc types.cc)
target_link_libraries(collectives_core PUBLIC fmt::fmt Threads::Threads)
set_source_files_properties(types.cc PROPERTIES COMPILE_DEFINITIONS COLLECTIVES_VERSION="${PROJECT_VERSION}")
