add_subdirectory(reduce)
add_subdirectory(core)
