# collectives_find_torch(PYTHON...): sets torch_python, torch_version, torch_module_suffix, torch_libraries and
# torch_headers from the first of these interpreters that has PyTorch. Without one, torch_python is empty, and
# torch_lacks_python_headers tells whether one was passed over for want of Python.h.
function(collectives_find_torch)
  set(torch_python "" PARENT_SCOPE)
  set(environment "")
  # pip isolates a build through these two. Without them the interpreter sees the user's packages again, and so
  # the PyTorch that the module will run under.
  if("$ENV{PYTHONPATH}" MATCHES "pip-build-env")
    set(environment --unset=PYTHONPATH --unset=PYTHONNOUSERSITE)
  endif()
  foreach(python IN LISTS ARGN)
    execute_process(
      COMMAND "${CMAKE_COMMAND}" -E env ${environment} "${python}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/find_torch.py"
      OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      continue()
    endif()
    list(POP_FRONT found version suffix folder)
    list(GET found -1 python_headers)
    if(NOT EXISTS "${python_headers}/Python.h")
      message(WARNING "${python} has PyTorch, but no ${python_headers}/Python.h. Install python3-dev.")
      set(torch_lacks_python_headers ON PARENT_SCOPE)
      continue()
    endif()
    set(torch_python "${python}" PARENT_SCOPE)
    set(torch_version "${version}" PARENT_SCOPE)
    set(torch_module_suffix "${suffix}" PARENT_SCOPE)
    set(torch_libraries "${folder}/libtorch_cpu.so" "${folder}/libc10.so" PARENT_SCOPE)
    set(torch_headers "${found}" PARENT_SCOPE)
    return()
  endforeach()
endfunction()
