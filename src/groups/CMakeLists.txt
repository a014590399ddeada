collectives_add_layer(collectives_groups
  bucket.cc byte_strings.cc child.cc communicator.cc failures.cc gradient_buckets.cc group.cc group_store.cc init.cc
  mesh.cc new_group.cc nonblocking.cc placement.cc settings.cc shared_memory.cc split.cc succession.cc succession_leader.cc
  succession_member.cc successor.cc tensors.cc transfers.cc turn.cc untaken_errors.cc work.cc worker.cc world.cc)
target_link_libraries(collectives_groups PUBLIC collectives_backends)
