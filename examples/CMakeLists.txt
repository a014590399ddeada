# Builds NAME.cc, runs it on some ranks, and checks what it prints.
function(collectives_add_example name expected)
  collectives_add_program(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE collectives::collectives)
  add_test(NAME example.${name} COMMAND collectives_cli run ${ARGN} -- $<TARGET_FILE:example_${name}>)
  set_tests_properties(example.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}" TIMEOUT 120)
endfunction()

collectives_add_example(all_reduce "^the mean over 4 ranks is 1.5, by shm\n$" -n 4)
collectives_add_example(elastic_training "3 ranks go on from step 40\n.*right, and identical on 3 ranks\n" -n 4 --keep-going)
collectives_add_example(pipeline_training "every schedule learns, with one process's gradients\n$" -n 3)
collectives_add_example(pipeline_tensor_parallel "^3 of 3 streams match one process\n$" -n 4)
target_link_libraries(example_pipeline_training PRIVATE collectives::pipeline)
target_link_libraries(example_pipeline_tensor_parallel PRIVATE collectives::pipeline)
