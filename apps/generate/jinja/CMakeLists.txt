collectives_add_layer(collectives_jinja builtins.cc lexer.cc operators.cc parser.cc strings.cc template.cc value.cc)
set_target_properties(collectives_jinja PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# A template runs once for an answer, so optimising would cost the build more than it saves.
target_compile_options(collectives_jinja PRIVATE -O0)
target_link_libraries(collectives_jinja PUBLIC collectives_model_files)
