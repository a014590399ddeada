add_subdirectory(jinja)
add_subdirectory(models)

# The subcommand is compiled with the program that holds it, so that CLI11 is parsed once.
target_sources(collectives_cli PRIVATE
  command/conversation.cc command/devices.cc command/flags.cc command/inputs.cc command/job.cc command/output.cc
  command/placement.cc command/prompt_progress.cc command/prompts.cc command/recovery.cc command/relay.cc
  command/session.cc command/transcript.cc)
set_target_properties(collectives_cli PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(collectives_cli PRIVATE collectives_models)
