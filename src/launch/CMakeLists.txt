collectives_add_layer(collectives_launch cores.cc keeper.cc launch.cc nodes.cc output.cc signals.cc supervisor.cc)
target_link_libraries(collectives_launch PUBLIC collectives_base PRIVATE collectives_bootstrap)
