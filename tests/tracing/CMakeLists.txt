collectives_add_test(trace_test
  SOURCES trace_test.cc
  LIBRARIES collectives::testing nlohmann_json::nlohmann_json
  LABELS multiproc)
