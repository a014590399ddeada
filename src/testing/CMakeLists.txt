collectives_add_layer(collectives_harness report.cc testing.cc verdict.cc)
target_link_libraries(collectives_harness PUBLIC collectives::collectives GTest::gtest PRIVATE collectives_launch)

collectives_add_layer(collectives_test_reference conformance/reference.cc)
target_compile_options(collectives_test_reference PRIVATE -ffp-contract=off)
target_link_libraries(collectives_test_reference PUBLIC collectives_base)

collectives_add_layer(collectives_testing
  conformance/any_source.cc conformance/bad_input.cc conformance/buckets.cc conformance/experts.cc
  conformance/model.cc conformance/numerics.cc conformance/operations.cc conformance/quantized.cc
  conformance/suite.cc conformance/transfers.cc conformance/user_layouts.cc conformance/work.cc)
add_library(collectives::testing ALIAS collectives_testing)
# Nothing refers to a test, so a linker takes the suite from the archive whole only if it is one object.
set_target_properties(collectives_testing PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(collectives_testing PRIVATE -O1)
target_link_libraries(collectives_testing PUBLIC collectives_harness collectives_test_reference)

# GoogleTest's macros would put the checkout's path into the installed library.
foreach(target collectives_harness collectives_testing)
  target_compile_options(${target} PRIVATE "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
endforeach()
