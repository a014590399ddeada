collectives_add_layer(collectives_launch
  cores.cc launch.cc node_messages.cc nodes.cc output.cc processes.cc rank_setup.cc reaper.cc signals.cc supervisor.cc)
target_link_libraries(collectives_launch PUBLIC collectives_base PRIVATE collectives_bootstrap)
