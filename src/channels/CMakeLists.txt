collectives_add_layer(collectives_channels
  gloo/gloo_connect.cc gloo/gloo_context.cc gloo/gloo_courier.cc gloo/mesh.cc gloo/socket_pipe.cc
  shm/segment.cc shm/shared_regions.cc shm/shm_pipe.cc)
target_link_libraries(collectives_channels PUBLIC collectives_control PRIVATE collectives_gloo_headers)
collectives_use_gloo(collectives_channels SHARED gloo/load_shared.cc STATIC gloo/link_static.cc)
if(COLLECTIVES_SANITIZE MATCHES undefined)
  # This check needs the type information of Gloo's classes, which only a link to Gloo gives.
  set_source_files_properties(gloo/gloo_connect.cc gloo/gloo_context.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=vptr)
endif()
