collectives_add_layer(collectives_control
  barrier.cc consensus.cc consensus_leader.cc control_plane.cc failure.cc frame.cc link.cc mailbox.cc overlay.cc
  overlay_lifelines.cc overlay_links.cc quorum.cc stall.cc status.cc survey.cc team.cc topology.cc watch.cc wills.cc)
target_link_libraries(collectives_control PUBLIC collectives_bootstrap collectives_call)
