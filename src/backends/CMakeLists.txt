add_subdirectory(reduce)

collectives_add_layer(collectives_backends
  backend.cc
  cpu/agreement.cc cpu/collectives.cc cpu/cpu_backend.cc cpu/matcher.cc cpu/messenger.cc
  gloo/gloo_connect.cc gloo/gloo_context.cc gloo/gloo_courier.cc gloo/mesh.cc gloo/network_transport.cc gloo/socket_pipe.cc
  hierarchical/two_level_transport.cc
  shm/segment.cc shm/shared_regions.cc shm/shm_pipe.cc shm/shm_transport.cc
  staging/staging_backend.cc)
target_link_libraries(collectives_backends PUBLIC collectives_control collectives_cuda collectives_reduce PRIVATE collectives_gloo_headers)
collectives_use_gloo(collectives_backends SHARED gloo/load_shared.cc STATIC gloo/link_static.cc)
if(COLLECTIVES_SANITIZE MATCHES undefined)
  # This check needs the type information of Gloo's classes, which only a link to Gloo gives.
  set_source_files_properties(gloo/gloo_connect.cc gloo/gloo_context.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=vptr)
endif()

if(TARGET collectives_nccl_headers)
  target_sources(collectives_backends PRIVATE
    nccl/checker.cc nccl/communicator.cc nccl/launch_gate.cc nccl/library.cc nccl/nccl_backend.cc
    nccl/watchdog.cc)
  target_link_libraries(collectives_backends PRIVATE $<BUILD_INTERFACE:collectives_nccl_headers>)
else()
  target_sources(collectives_backends PRIVATE nccl/absent.cc)
endif()
