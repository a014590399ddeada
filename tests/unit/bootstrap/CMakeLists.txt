collectives_add_test(bootstrap_test
  SOURCES addresses_test.cc join_test.cc parsers_test.cc placement_test.cc secret_test.cc store_state_test.cc
          store_test.cc "${PROJECT_SOURCE_DIR}/tests/fuzz/store_script.cc"
  LIBRARIES collectives_bootstrap collectives_launch)

collectives_add_test(networks_test
  SOURCES networks_test.cc
  LIBRARIES collectives::testing collectives_bootstrap collectives_test_network
  LABELS launch)

add_subdirectory("${PROJECT_SOURCE_DIR}/tests/fuzz" "${PROJECT_BINARY_DIR}/tests/fuzz")
