collectives_add_test(network_test SOURCES connection_test.cc control_test.cc multiplexer_test.cc
                     LIBRARIES collectives_channels LABELS unit)
