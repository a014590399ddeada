add_subdirectory(conformance)
collectives_add_test(cpu_conformance_test SOURCES cpu_conformance_test.cc
                     LIBRARIES collectives_conformance LABELS multiproc)
collectives_add_test(network_conformance_test SOURCES network_conformance_test.cc
                     LIBRARIES collectives_conformance collectives_test_network LABELS multiproc)
collectives_add_test(backlog_test SOURCES backlog_test.cc LIBRARIES collectives::testing LABELS multiproc)
collectives_add_test(traffic_test SOURCES traffic_test.cc LIBRARIES collectives::testing)
