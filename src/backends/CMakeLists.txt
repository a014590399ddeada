collectives_add_layer(collectives_backends
  backend.cc
  cpu/agreement.cc cpu/collectives.cc cpu/cpu_backend.cc cpu/matcher.cc cpu/messenger.cc
  network/network_exchange.cc network/network_transport.cc network/two_level_gather.cc
  network/two_level_transport.cc
  shm/shm_pair.cc shm/shm_transport.cc
  staging/staging_backend.cc)
target_link_libraries(collectives_backends PUBLIC collectives_algorithms collectives_channels collectives_cuda)

if(TARGET collectives_nccl_headers)
  target_sources(collectives_backends PRIVATE
    nccl/checker.cc nccl/communicator.cc nccl/launch_gate.cc nccl/library.cc nccl/nccl_backend.cc
    nccl/watchdog.cc)
  target_link_libraries(collectives_backends PRIVATE $<BUILD_INTERFACE:collectives_nccl_headers>)
else()
  target_sources(collectives_backends PRIVATE nccl/absent.cc)
endif()
