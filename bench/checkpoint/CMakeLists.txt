collectives_add_program(checkpoint_bench encoders.cc main.cc saves.cc)
target_link_libraries(checkpoint_bench PRIVATE collectives::checkpoint collectives_launch PkgConfig::COLLECTIVES_ISAL)
# Its own code only sets up what it times.
target_compile_options(checkpoint_bench PRIVATE -O1)
