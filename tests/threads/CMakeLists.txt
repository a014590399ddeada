# The tsan preset builds and runs only this. The other presets run it too.
collectives_add_test(tsan_tests
  SOURCES groups_test.cc shared_memory_test.cc
  LIBRARIES collectives_groups soak_calls
  LABELS tsan)
