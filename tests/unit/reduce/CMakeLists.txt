collectives_add_test(reduce_test SOURCES reduce_test.cc
                     LIBRARIES collectives_reduce collectives_test_reference hwy::hwy LABELS unit)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_test(NAME SimdTargets.ConvertFloat16InHardware
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_float16.sh" "${CMAKE_OBJDUMP}" $<TARGET_FILE:collectives_reduce>)
  set_tests_properties(SimdTargets.ConvertFloat16InHardware PROPERTIES TIMEOUT 300 LABELS unit)
endif()
