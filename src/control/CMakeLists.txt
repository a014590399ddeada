collectives_add_layer(collectives_control
  barrier.cc control_plane.cc failure.cc frame.cc link.cc mailbox.cc overlay.cc overlay_links.cc stall.cc status.cc survey.cc
  team.cc watch.cc)
target_link_libraries(collectives_control PUBLIC collectives_bootstrap collectives_call)
