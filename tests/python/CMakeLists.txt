# A sanitized module cannot be loaded into an ordinary Python.
if(COLLECTIVES_SANITIZE)
  return()
endif()

set(COLLECTIVES_PYTHON "" CACHE STRING "A Python with PyTorch, for the backend's tests; found if empty")
set(candidates "${COLLECTIVES_PYTHON}")
if(NOT candidates)
  # The last is where .ci/run and the benchmarks install PyTorch.
  set(cache "$ENV{HOME}/.cache")
  if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
    set(cache "$ENV{XDG_CACHE_HOME}")
  endif()
  set(candidates python3 "${cache}/collectives/pytorch/bin/python")
endif()
include("${PROJECT_SOURCE_DIR}/python/Torch.cmake")
collectives_find_torch(${candidates})

if(NOT torch_python)
  if(COLLECTIVES_PYTHON)
    message(FATAL_ERROR "COLLECTIVES_PYTHON is \"${COLLECTIVES_PYTHON}\", which is not a Python with PyTorch")
  endif()
  add_test(NAME pytorch.needs_pytorch_installed COMMAND "${CMAKE_COMMAND}" -E echo
           "Skipped: python3 has no PyTorch. Install it, or set COLLECTIVES_PYTHON to a Python that has it.")
  set_tests_properties(pytorch.needs_pytorch_installed PROPERTIES LABELS pytorch SKIP_REGULAR_EXPRESSION "Skipped")
  return()
endif()

add_subdirectory("${PROJECT_SOURCE_DIR}/python" "${PROJECT_BINARY_DIR}/python")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/python/interpreter.txt" CONTENT "${torch_python}")

# For bench/pytorch.
add_library(null_backend MODULE EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/bench/null_backend.cc")
target_compile_features(null_backend PRIVATE cxx_std_20)
target_include_directories(null_backend SYSTEM PRIVATE ${torch_headers})
target_link_libraries(null_backend PRIVATE ${torch_libraries})
set_target_properties(null_backend PROPERTIES
  PREFIX "" SUFFIX "${torch_module_suffix}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python"
  CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)

# Importing PyTorch takes seconds, so each file is one test, which imports it once and forks its ranks.
foreach(name operations callbacks differential training faults startup sparse signals observing recovery)
  add_test(NAME pytorch.${name} COMMAND "${torch_python}" "${CMAKE_CURRENT_SOURCE_DIR}/torch_${name}_test.py" -v)
  set_tests_properties(pytorch.${name} PROPERTIES TIMEOUT 600 LABELS pytorch
                       ENVIRONMENT "COLLECTIVES_PROGRAM=$<TARGET_FILE:collectives_cli>"
                       ENVIRONMENT_MODIFICATION "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
endforeach()

add_test(NAME pytorch.analyze COMMAND "${torch_python}" "${CMAKE_CURRENT_SOURCE_DIR}/torch_analyze_test.py" -v)
set_tests_properties(pytorch.analyze PROPERTIES TIMEOUT 600 LABELS pytorch
                     ENVIRONMENT "COLLECTIVES_PROGRAM=$<TARGET_FILE:collectives_cli>")
