collectives_add_program(scale_bench job.cc main.cc)
target_link_libraries(scale_bench PRIVATE collectives::collectives CLI11::CLI11)
