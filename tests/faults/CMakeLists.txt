collectives_add_test(fault_tests
  SOURCES absence_test.cc callers_test.cc crosstalk_test.cc fuzz_test.cc misuse_test.cc
          network_test.cc quorum_test.cc repair_test.cc shrink_test.cc stage.cc surroundings_test.cc training_test.cc
  LIBRARIES collectives::testing collectives_bootstrap collectives_test_network
  LABELS faults)
target_include_directories(fault_tests PRIVATE "${PROJECT_SOURCE_DIR}/examples")
