add_subdirectory(analyze)
