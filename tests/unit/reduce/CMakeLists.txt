collectives_add_test(reduce_test SOURCES reduce_test.cc
                     LIBRARIES collectives_reduce collectives_test_reference hwy::hwy LABELS unit)
