collectives_add_program(training_bench main.cc quantized.cc tokens.cc)
target_link_libraries(training_bench PRIVATE collectives::collectives collectives_reduce)
