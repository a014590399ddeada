add_custom_target(examples)
add_dependencies(examples collectives_cli)

# Builds NAME.cc, runs it with the launcher's flags and its own ARGUMENTS, and checks what it prints.
function(collectives_add_example name expected)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" ARGUMENTS)
  collectives_add_program(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE collectives::collectives)
  add_dependencies(examples example_${name})
  add_test(NAME example.${name}
           COMMAND collectives_cli run ${arg_UNPARSED_ARGUMENTS} -- $<TARGET_FILE:example_${name}> ${arg_ARGUMENTS})
  set_tests_properties(example.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}" TIMEOUT 120)
endfunction()

collectives_add_example(all_reduce "^the mean over 4 ranks is 1.5, by shm\n$" -n 4)
collectives_add_example(survive "world rank 2 .*\n3 ranks learnt the weight 3\n" -n 4 --keep-going ARGUMENTS 2)
collectives_add_example(elastic_training "3 ranks go on from step 40\n.*right, and identical on 3 ranks\n" -n 4 --keep-going)
collectives_add_example(pipeline_training "after 5 replacements, 0 layers differ from an undisturbed run's\n$"
                        -n 4 --max-replacements 5 ARGUMENTS 5 1)
collectives_add_example(pipeline_tensor_parallel "^3 of 3 streams match one process\n$" -n 4)
target_link_libraries(example_pipeline_training PRIVATE collectives::checkpoint collectives::pipeline)
target_link_libraries(example_pipeline_tensor_parallel PRIVATE collectives::pipeline)
collectives_add_example(sharded_checkpoints "3 ranks go on from step [0-9]+\n.*right, and identical to the" -n 4 --keep-going)
target_link_libraries(example_sharded_checkpoints PRIVATE collectives::checkpoint)
