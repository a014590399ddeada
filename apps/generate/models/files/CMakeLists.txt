find_package(OpenSSL 3.0 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(COLLECTIVES_UNICODE REQUIRED QUIET IMPORTED_TARGET GLOBAL oniguruma>=6.9 libutf8proc)
# Only its headers are needed to build. The library is loaded for a download.
pkg_check_modules(COLLECTIVES_DOWNLOAD REQUIRED QUIET libcurl)

collectives_add_layer(collectives_model_files
  added_tokens.cc bpe.cc chat_config.cc checksum.cc generation_config.cc gguf.cc gguf_config.cc gguf_parts.cc
  gguf_tokenizer.cc gguf_vocabulary.cc http.cc hub.cc hub_cache.cc hub_client.cc hub_download.cc hub_options.cc
  input_file.cc json_field.cc json_file.cc model_config.cc normalizer.cc partial_file.cc pattern.cc progress_bar.cc
  rotary_config.cc safetensors.cc sentencepiece.cc stored_tensor.cc tokenizer.cc tokenizer_config.cc unicode.cc
  weight_files.cc)
set_target_properties(collectives_model_files PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(collectives_model_files SYSTEM PRIVATE ${COLLECTIVES_DOWNLOAD_INCLUDE_DIRS})
target_include_directories(collectives_model_files PUBLIC "${PROJECT_SOURCE_DIR}/apps/generate")
target_link_libraries(collectives_model_files
  PUBLIC collectives_base collectives::compute
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::COLLECTIVES_UNICODE)
