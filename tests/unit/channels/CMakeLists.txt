collectives_add_test(channel_test SOURCES contract_test.cc message_channel_test.cc
                     LIBRARIES collectives_fabric collectives_gloo LABELS unit)
target_include_directories(channel_test PRIVATE "${PROJECT_SOURCE_DIR}/examples")
if(TARGET collectives_fabric_headers)
  target_sources(channel_test PRIVATE fabric_test.cc)
endif()
if(TARGET collectives_gloo_headers)
  # It replaces functions of the C library, so it has a program of its own.
  collectives_add_test(gloo_stray_test SOURCES gloo_stray_test.cc LIBRARIES collectives_gloo LABELS unit)
endif()
