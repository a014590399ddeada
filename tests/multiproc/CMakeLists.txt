add_subdirectory(conformance)
collectives_add_test(cpu_conformance_test SOURCES cpu_conformance_test.cc
                     LIBRARIES collectives_conformance LABELS multiproc)
