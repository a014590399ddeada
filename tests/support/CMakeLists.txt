collectives_add_layer(collectives_test_network network_namespaces.cc)
target_include_directories(collectives_test_network PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(collectives_test_network PUBLIC collectives_base)

# For built_backends.h.
add_library(collectives_test_backends INTERFACE)
target_compile_definitions(collectives_test_backends INTERFACE
  COLLECTIVES_HAS_GLOO=$<TARGET_EXISTS:collectives_gloo_headers>
  COLLECTIVES_HAS_FABRIC=$<TARGET_EXISTS:collectives_fabric_headers>)
