collectives_add_test(base_test SOURCES limits_test.cc memory_test.cc scheduling_test.cc text_test.cc types_test.cc validate_test.cc
                     LIBRARIES collectives_call LABELS unit)
