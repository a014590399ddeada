# An object library, because a linker would drop tests that nothing refers to from an archive.
add_library(collectives_conformance OBJECT
  bad_input.cc model.cc numerics.cc operations.cc suite.cc transfers.cc work.cc)
collectives_configure(collectives_conformance)
target_compile_options(collectives_conformance PRIVATE -O1)
target_link_libraries(collectives_conformance
  PUBLIC collectives::testing collectives_test_reference
  PRIVATE collectives_reduce hwy::hwy)
