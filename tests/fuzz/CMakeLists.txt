# docs/testing.md says how to build and run it.
option(COLLECTIVES_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
if(NOT COLLECTIVES_FUZZ)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "COLLECTIVES_FUZZ needs Clang, but the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()

# The state machine is compiled again here, with the coverage that guides the fuzzer.
set(store "${PROJECT_SOURCE_DIR}/src/bootstrap/store")
collectives_add_program(store_fuzz
  store_fuzz.cc store_script.cc "${store}/job_guard.cc" "${store}/protocol.cc" "${store}/round.cc" "${store}/state.cc"
  "${store}/state_connections.cc")
target_include_directories(store_fuzz PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(store_fuzz PRIVATE -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_link_options(store_fuzz PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_libraries(store_fuzz PRIVATE collectives_base)

# The readers of model files, without those that download.
get_target_property(readers collectives_model_files SOURCES)
list(FILTER readers EXCLUDE REGEX "checksum|http|hub|partial_file|progress_bar")
list(TRANSFORM readers PREPEND "${PROJECT_SOURCE_DIR}/apps/generate/models/files/")
collectives_add_layer(collectives_fuzzed_readers ${readers})
target_include_directories(collectives_fuzzed_readers PUBLIC "${PROJECT_SOURCE_DIR}/apps/generate")
target_compile_options(collectives_fuzzed_readers
  PUBLIC -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_link_options(collectives_fuzzed_readers PUBLIC -fsanitize=fuzzer,address,undefined)
target_link_libraries(collectives_fuzzed_readers
  PUBLIC collectives::compute PRIVATE nlohmann_json::nlohmann_json PkgConfig::COLLECTIVES_UNICODE)
foreach(format gguf weights)
  collectives_add_program(${format}_fuzz ${format}_fuzz.cc ${format}_script.cc)
  target_link_libraries(${format}_fuzz PRIVATE collectives_fuzzed_readers collectives_tiny_model)
endforeach()

get_target_property(analysis collectives_analyze SOURCES)
list(TRANSFORM analysis PREPEND "${PROJECT_SOURCE_DIR}/src/planner/analyze/")
find_package(simdjson CONFIG REQUIRED)
collectives_add_program(trace_fuzz trace_fuzz.cc trace_script.cc ${analysis})
target_include_directories(trace_fuzz PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(trace_fuzz PRIVATE -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_link_options(trace_fuzz PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_libraries(trace_fuzz PRIVATE collectives::pipeline nlohmann_json::nlohmann_json simdjson::simdjson)
