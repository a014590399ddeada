collectives_add_layer(collectives_rendezvous
  address.cc find_store.cc host.cc join.cc launcher_env.cc process_tree.cc socket.cc torch_store.cc
  store/client.cc store/job_guard.cc store/protocol.cc store/round.cc store/server.cc store/state.cc)
target_link_libraries(collectives_rendezvous PUBLIC collectives_core PRIVATE Boost::headers)
