collectives_add_test(bench_pattern_test SOURCES pattern_test.cc LIBRARIES bench_loop collectives_test_reference)

find_package(nlohmann_json CONFIG REQUIRED)
collectives_add_test(bench_sweep_test
  SOURCES sweep_test.cc
  LIBRARIES bench_sweep collectives_launch nlohmann_json::nlohmann_json)
target_compile_definitions(bench_sweep_test PRIVATE ALLREDUCE_BENCH="$<TARGET_FILE:allreduce_bench>")
add_dependencies(bench_sweep_test allreduce_bench)

foreach(mode tokens quantized)
  add_test(NAME TrainingBench.${mode} COMMAND collectives_cli run -n 2 -- $<TARGET_FILE:training_bench> --mode ${mode} --rounds 1)
  set_tests_properties(TrainingBench.${mode} PROPERTIES TIMEOUT 300 LABELS multiproc)
endforeach()
set_tests_properties(TrainingBench.quantized PROPERTIES ENVIRONMENT COLLECTIVES_CPU_BACKEND=tcp)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
# Jobs compares the library with Gloo.
set(suites Arithmetic)
if(TARGET compare_gloo)
  list(APPEND suites Jobs)
endif()
foreach(suite IN LISTS suites)
  add_test(NAME Comparison.${suite} COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/comparison_test.py" ${suite})
  set_tests_properties(Comparison.${suite} PROPERTIES
    TIMEOUT 300
    ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/bench;COLLECTIVES_BUILD=${PROJECT_BINARY_DIR}")
endforeach()
