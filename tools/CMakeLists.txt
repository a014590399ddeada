# The target cannot be called `collectives`: that is the library.
collectives_add_program(collectives_cli main.cc run.cc)
set_target_properties(collectives_cli PROPERTIES OUTPUT_NAME collectives)
target_link_libraries(collectives_cli PRIVATE collectives_launch CLI11::CLI11)
