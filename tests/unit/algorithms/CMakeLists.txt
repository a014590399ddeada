find_package(Boost CONFIG QUIET OPTIONAL_COMPONENTS context)
if(NOT TARGET Boost::context)
  add_test(NAME Algorithms.NeedFibers COMMAND sh -c "echo 'Boost.Context was not found'; exit 77")
  set_tests_properties(Algorithms.NeedFibers PROPERTIES SKIP_RETURN_CODE 77 LABELS unit)
  return()
endif()
collectives_add_test(algorithms_test SOURCES memory_network.cc results_test.cc scaling_test.cc
                     LIBRARIES collectives_algorithms collectives_test_reference Boost::context LABELS unit)
