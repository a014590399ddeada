collectives_add_layer(collectives_testing report.cc testing.cc verdict.cc)
add_library(collectives::testing ALIAS collectives_testing)
target_link_libraries(collectives_testing
  PUBLIC collectives::collectives GTest::gtest
  PRIVATE collectives_launch)
# GoogleTest's macros would put the checkout's path into the installed library.
target_compile_options(collectives_testing PRIVATE "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
