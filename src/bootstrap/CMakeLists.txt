collectives_add_layer(collectives_bootstrap
  addresses.cc admission.cc application.cc directory.cc find_store.cc host.cc job.cc join.cc launcher_env.cc
  launcher_notice.cc lobby.cc newcomer.cc process_tree.cc published_store.cc secret.cc
  torch_store.cc store/client.cc store/job_guard.cc store/protocol.cc store/round.cc store/server.cc store/state.cc
  store/state_connections.cc)
target_link_libraries(collectives_bootstrap PUBLIC collectives_net)
