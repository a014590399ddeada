collectives_add_test(core_test SOURCES limits_test.cc text_test.cc types_test.cc validate_test.cc
                     LIBRARIES collectives_core LABELS unit)
