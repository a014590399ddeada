add_subdirectory(message)
add_subdirectory(fabric)
add_subdirectory(gloo)

collectives_add_layer(collectives_channels
  lane_pipe.cc multiplexer.cc network.cc provided_network.cc
  shm/handover.cc shm/rounds.cc shm/segment.cc shm/shared_regions.cc shm/shm_pipe.cc
  tcp/tcp_network.cc)
target_link_libraries(collectives_channels PUBLIC collectives_control collectives_fabric collectives_gloo)
