collectives_add_layer(collectives_groups
  child.cc communicator.cc group.cc init.cc new_group.cc settings.cc shrink.cc split.cc worker.cc)
target_link_libraries(collectives_groups PUBLIC collectives_backends)
