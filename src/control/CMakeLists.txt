collectives_add_layer(collectives_control
  control_plane.cc doorman.cc failure.cc link.cc link_up.cc stall.cc status.cc team.cc watch.cc)
target_link_libraries(collectives_control PUBLIC collectives_bootstrap collectives_call)
