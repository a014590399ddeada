add_subdirectory(reduce)
add_subdirectory(base)
add_subdirectory(bootstrap)
add_subdirectory(network)
