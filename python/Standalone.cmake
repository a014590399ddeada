# What pip's build does first: it finds the user's PyTorch, and adds the library, to be linked statically.

include(Torch.cmake)
# Installers other than pip build with an interpreter of their own, so the active environment's comes next.
set(candidates "${Python_EXECUTABLE}")
foreach(variable VIRTUAL_ENV CONDA_PREFIX)
  if(DEFINED ENV{${variable}})
    list(APPEND candidates "$ENV{${variable}}/bin/python")
  endif()
endforeach()
collectives_find_torch(${candidates})
if(NOT torch_python)
  message(FATAL_ERROR
    "collectives is built against the PyTorch that you use, and found none for ${Python_EXECUTABLE}. "
    "Install PyTorch first. If it is installed, let the build see it:\n"
    "  pip install scikit-build-core cmake ninja\n"
    "  pip install --no-build-isolation SOURCE\n")
endif()
message(STATUS "Building for PyTorch ${torch_version} of ${torch_python}")

# A conda environment on the PATH has other versions of fmt and the like, which are not meant for this build.
# CMAKE_PREFIX_PATH still chooses any.
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
set(missing "")
foreach(package Boost fmt hwy nlohmann_json)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
find_package(OpenSSL 3.0 QUIET)
if(NOT OpenSSL_FOUND)
  list(APPEND missing OpenSSL)
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR
    "These C++ libraries are missing: ${missing}. On Debian or Ubuntu:\n"
    "  sudo apt-get install libboost-dev libfmt-dev libhwy-dev libssl-dev nlohmann-json3-dev\n")
endif()
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH ON)

set(BUILD_SHARED_LIBS OFF)
set(COLLECTIVES_CUDA OFF CACHE BOOL "The backend takes only CPU tensors")
add_subdirectory(.. library EXCLUDE_FROM_ALL)
