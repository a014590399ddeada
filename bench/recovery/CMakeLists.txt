collectives_add_program(recovery_bench main.cc)
target_link_libraries(recovery_bench PRIVATE collectives::checkpoint collectives_launch collectives_bootstrap)
# Its own code only sets up what it times.
target_compile_options(recovery_bench PRIVATE -O1)
