# The installed suite, and the test that only the project's own programs can run.
add_library(collectives_conformance OBJECT simd_conformance.cc)
collectives_configure(collectives_conformance)
target_compile_options(collectives_conformance PRIVATE ${collectives_test_optimisation})
target_include_directories(collectives_conformance INTERFACE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(collectives_conformance PUBLIC collectives::testing PRIVATE collectives_reduce hwy::hwy)

collectives_add_test(cpu_conformance_test SOURCES cpu_conformance_test.cc
                     LIBRARIES collectives_conformance LABELS multiproc)
collectives_add_test(network_conformance_test SOURCES network_conformance_test.cc
                     LIBRARIES collectives_conformance collectives_test_network LABELS multiproc)
collectives_add_test(matcher_test SOURCES backlog_test.cc hang_up_test.cc
                     LIBRARIES collectives::testing LABELS multiproc)
collectives_add_test(traffic_test SOURCES cache_lines_test.cc traffic_test.cc LIBRARIES collectives::testing)
