find_package(simdjson CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

# Part of collectives::pipeline. It has a target of its own so that the fuzzer can ask for its sources.
add_library(collectives_analyze OBJECT
  allocations.cc analyze.cc arrange.cc autograd.cc calls.cc choice.cc event.cc event_parser.cc files.cc join.cc
  labels.cc layer_memory.cc measure.cc memory_events.cc memory_meter.cc names.cc optimizer_state.cc other_work.cc
  passes.cc rank_costs.cc recorded.cc repeats.cc step_memory.cc steps.cc trace.cc trace_input.cc trace_reader.cc)
collectives_configure(collectives_analyze)
set_target_properties(collectives_analyze PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(collectives_analyze PRIVATE
  collectives_base nlohmann_json::nlohmann_json simdjson::simdjson ZLIB::ZLIB)

target_sources(collectives_pipeline PRIVATE $<TARGET_OBJECTS:collectives_analyze>)
target_link_libraries(collectives_pipeline PRIVATE simdjson::simdjson ZLIB::ZLIB)
