enable_language(C)
add_executable(c_api_test c_api_test.c)
set_target_properties(c_api_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_compile_options(c_api_test PRIVATE -Wall -Wextra -Wpedantic $<$<BOOL:${COLLECTIVES_WERROR}>:-Werror>)
target_link_libraries(c_api_test PRIVATE collectives::collectives)
add_test(NAME CApi.FromC COMMAND collectives_cli run -n 3 --max-replacements 1 -- $<TARGET_FILE:c_api_test>)
set_tests_properties(CApi.FromC PROPERTIES TIMEOUT 300 LABELS multiproc
                     PASS_REGULAR_EXPRESSION "all passed" FAIL_REGULAR_EXPRESSION "line [0-9]+:|Sanitizer")

get_directory_property(python DIRECTORY ../python DEFINITION torch_python)
if(python AND TARGET collectives_shared_collectives)
  add_test(NAME CApi.FromCtypes COMMAND collectives_cli run -n 2 -- "${python}" "${CMAKE_CURRENT_SOURCE_DIR}/ctypes_test.py"
                                        $<TARGET_FILE:collectives_shared_collectives>)
  set_tests_properties(CApi.FromCtypes PROPERTIES TIMEOUT 300 LABELS multiproc)
endif()
