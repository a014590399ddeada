collectives_add_layer(soak_calls call.cc)
target_include_directories(soak_calls PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(soak_calls PUBLIC collectives_groups)

collectives_add_program(soak board.cc checkpoint_faults.cc follow.cc group_faults.cc main.cc membership_faults.cc
                        membership_rank.cc plan.cc supervisor.cc)
set_target_properties(soak PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_link_libraries(soak PRIVATE soak_calls collectives::checkpoint collectives::collectives collectives_test_network)

# The longer deadline leaves room for a loaded machine.
add_test(NAME Soak.TwentyFaults COMMAND soak --faults 20 --jobs 3 --deadline 2000)
add_test(NAME Soak.TwelveCheckpointFaults COMMAND soak --scenario checkpoints --faults 12 --jobs 3 --deadline 2000)
set_tests_properties(Soak.TwentyFaults Soak.TwelveCheckpointFaults PROPERTIES TIMEOUT 300 LABELS multiproc)

add_test(NAME Soak.TwoJobsThatStayAtFullSize COMMAND soak --scenario membership --faults 2 --jobs 2 --deadline 2000)
foreach(defect IN ITEMS result successor)
  add_test(NAME Soak.FindsPlanted.membership.${defect} COMMAND soak --scenario membership --faults 1 --plant ${defect})
  set_tests_properties(Soak.FindsPlanted.membership.${defect} PROPERTIES PASS_REGULAR_EXPRESSION " ${defect}: rank.*failed\n")
endforeach()
set_tests_properties(Soak.TwoJobsThatStayAtFullSize Soak.FindsPlanted.membership.result Soak.FindsPlanted.membership.successor
  PROPERTIES TIMEOUT 600 LABELS multiproc SKIP_REGULAR_EXPRESSION "cannot make hosts|nft is not installed")

# Each checker must count a defect that is committed on purpose, and so fail the run.
function(add_planted_defect defect label)
  add_test(NAME Soak.FindsPlanted.${defect} COMMAND soak --faults 1 --seed 3 --plant ${defect} ${ARGN})
  set_tests_properties(Soak.FindsPlanted.${defect} PROPERTIES
    TIMEOUT 300 LABELS multiproc PASS_REGULAR_EXPRESSION "\n${label}: [1-9].*failed\n")
endfunction()
add_planted_defect(hang "hangs" --limit 1000)
add_planted_defect(result "wrong results")
add_planted_defect(blame "wrongly blamed ranks")
add_planted_defect(touch "buffers touched after an error")
add_planted_defect(leak "leaks" --deadline 10)
add_planted_defect(crash "crashes")
add_test(NAME Soak.FindsPlanted.state COMMAND soak --scenario checkpoints --faults 1 --seed 1 --plant result)
set_tests_properties(Soak.FindsPlanted.state PROPERTIES
  TIMEOUT 300 LABELS multiproc PASS_REGULAR_EXPRESSION "\nwrong results: [1-9].*failed\n")
