collectives_add_program(compute_bench cases.cc main.cc)
target_link_libraries(compute_bench PRIVATE collectives::compute)
# Its own code only sets up what it times.
target_compile_options(compute_bench PRIVATE -O1)
