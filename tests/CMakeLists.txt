# For support/built_backends.h.
add_compile_definitions(COLLECTIVES_HAS_GLOO=$<TARGET_EXISTS:collectives_gloo_headers>
                        COLLECTIVES_HAS_FABRIC=$<TARGET_EXISTS:collectives_fabric_headers>)

add_subdirectory(support)
add_subdirectory(unit)
add_subdirectory(multiproc)
add_subdirectory(launch)
add_subdirectory(bench)
add_subdirectory(soak)
add_subdirectory(threads)
add_subdirectory(tracing)
add_subdirectory(faults)
add_subdirectory(gpu)
add_subdirectory(groups) # after gpu, whose program it adds a test to
add_subdirectory(compute)
add_subdirectory(pipeline)
add_subdirectory(planner)
add_subdirectory(models)
add_subdirectory(generate)
add_subdirectory(checkpoint)
if(TARGET blob_encoder)
  add_subdirectory(blob_encoder)
endif()
add_subdirectory(python)
add_subdirectory(c_api) # after python, whose interpreter has NumPy

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
add_test(NAME Layers.IncludeOnlyLowerFolders
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_layers.py" "${PROJECT_SOURCE_DIR}")
