collectives_add_layer(collectives_tiny_model tiny_gguf.cc tiny_model.cc)
# Most of its time to compile would go on optimising the JSON library.
target_compile_options(collectives_tiny_model PRIVATE -O0)
target_include_directories(collectives_tiny_model PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(collectives_tiny_model PUBLIC collectives_test_reference PRIVATE nlohmann_json::nlohmann_json)

collectives_add_program(tokenize_lines tokenize_lines.cc)
set_target_properties(tokenize_lines PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_compile_options(tokenize_lines PRIVATE -O0)
target_link_libraries(tokenize_lines PRIVATE collectives_model_files)

collectives_add_test(model_files_tests
  SOURCES byte_fallback_test.cc config_test.cc gguf_hub_test.cc gguf_test.cc hub_test.cc mock_hub.cc
          safetensors_test.cc tokenizer_config_test.cc tokenizer_test.cc ../fuzz/gguf_script.cc
          ../fuzz/weights_script.cc
  LIBRARIES collectives_models collectives_tiny_model)
target_compile_options(model_files_tests PRIVATE -O0)
