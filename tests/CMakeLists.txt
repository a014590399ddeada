add_subdirectory(support)
add_subdirectory(unit)
add_subdirectory(multiproc)
add_subdirectory(launch)
add_subdirectory(bench)
add_subdirectory(soak)
add_subdirectory(tracing)
add_subdirectory(groups) # after gpu, whose program it adds a test to
add_subdirectory(faults)
