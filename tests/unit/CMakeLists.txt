add_subdirectory(reduce)
add_subdirectory(core)
add_subdirectory(rendezvous)
