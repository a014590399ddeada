# What pip's build checks before it compiles anything, so that one message names all that is missing.

include("${CMAKE_CURRENT_LIST_DIR}/Torch.cmake")

# Each entry is a package's name in Debian, and its name in conda-forge.
set(collectives_tools g++:gxx patchelf:patchelf pkgconf:pkgconf)
set(collectives_libraries
  libboost-dev:libboost-devel libcli11-dev:cli11 libfmt-dev:fmt libhwy-dev:libhwy libisal-dev:isa-l
  libssl-dev:openssl nlohmann-json3-dev:nlohmann_json)

# collectives_install_advice(out ENTRY...): the commands that install those. CMake does not wrap indented lines.
function(collectives_install_advice out)
  list(TRANSFORM ARGN REPLACE ":.*" "" OUTPUT_VARIABLE debian)
  list(TRANSFORM ARGN REPLACE ".*:" "" OUTPUT_VARIABLE conda)
  list(JOIN debian " " debian)
  list(JOIN conda " " conda)
  string(CONCAT advice
    "On Debian or Ubuntu:\n  sudo apt-get install ${debian}\n"
    "Or in a conda environment:\n"
    "  conda install -c conda-forge ${conda} && export CMAKE_PREFIX_PATH=$CONDA_PREFIX\n")
  set(${out} "${advice}" PARENT_SCOPE)
endfunction()

# Comes before project(), whose own message would not say what to install.
function(collectives_require_compiler)
  # scikit-build-core sets CXX to the compiler that built Python, unless the user has set it.
  separate_arguments(names UNIX_COMMAND "$ENV{CXX}")
  list(SUBLIST names 0 1 names)
  if(CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE)
    return()
  elseif(NOT names)
    set(names c++ g++ clang++)
  endif()
  find_program(compiler NAMES ${names} NO_CACHE)
  if(NOT compiler)
    # CMake cannot look for libraries without a compiler, so the advice names them all.
    collectives_install_advice(advice ${collectives_tools} ${collectives_libraries} python3-dev:python)
    list(JOIN names " or " names)
    message(FATAL_ERROR "collectives needs a C++ compiler, and found no ${names}. CXX chooses another. ${advice}")
  endif()
endfunction()

function(collectives_check_compiler problems_out)
  set(oldest_GNU 12)
  set(oldest_Clang 16)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
    string(CONCAT problem
      "collectives needs GCC ${oldest_GNU} or Clang ${oldest_Clang}, or later, and ${CMAKE_CXX_COMPILER} is "
      "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Choose a newer one with CXX, for example:\n"
      "  sudo apt-get install g++-${oldest_GNU} && export CXX=g++-${oldest_GNU}\n")
    set(${problems_out} "${${problems_out}}${problem}" PARENT_SCOPE)
  endif()
endfunction()

# Finds the user's PyTorch and the libraries. It is a macro so that the whole build uses what it found.
macro(collectives_require_packages)
  set(problems "")
  collectives_check_compiler(problems)

  # Installers other than pip build with an interpreter of their own, so the active environment's comes next.
  set(candidates "${Python_EXECUTABLE}")
  foreach(variable VIRTUAL_ENV CONDA_PREFIX)
    if(DEFINED ENV{${variable}})
      list(APPEND candidates "$ENV{${variable}}/bin/python")
    endif()
  endforeach()
  collectives_find_torch(${candidates})

  find_program(COLLECTIVES_PATCHELF patchelf)
  find_package(PkgConfig QUIET)
  # A conda environment on the PATH has other versions of fmt and the like, which are not meant for this build.
  # CMAKE_PREFIX_PATH still chooses any.
  set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
  foreach(name Boost CLI11 fmt hwy nlohmann_json)
    find_package(${name} CONFIG QUIET)
  endforeach()
  find_package(OpenSSL 3.0 QUIET)
  find_path(COLLECTIVES_ISAL_HEADERS isa-l/erasure_code.h)
  unset(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH)

  set(entries ${collectives_tools} ${collectives_libraries})
  set(results CMAKE_CXX_COMPILER COLLECTIVES_PATCHELF PKG_CONFIG_FOUND
    Boost_FOUND CLI11_FOUND fmt_FOUND hwy_FOUND COLLECTIVES_ISAL_HEADERS OpenSSL_FOUND nlohmann_json_FOUND)
  set(missing "")
  foreach(entry result IN ZIP_LISTS entries results)
    if(NOT ${result})
      list(APPEND missing ${entry})
    endif()
  endforeach()

  if(NOT torch_python AND torch_lacks_python_headers)
    list(APPEND missing python3-dev:python)
  elseif(NOT torch_python)
    string(APPEND problems
      "collectives is built against the PyTorch that you use, and found none for ${Python_EXECUTABLE}. "
      "Install PyTorch first. If it is installed, let the build see it:\n"
      "  pip install scikit-build-core cmake ninja\n"
      "  pip install --no-build-isolation SOURCE\n")
  endif()
  if(missing)
    collectives_install_advice(advice ${missing})
    string(APPEND problems "Packages that the build needs are missing. ${advice}")
  endif()
  if(problems)
    message(FATAL_ERROR "${problems}")
  endif()
  message(STATUS "Building for PyTorch ${torch_version} of ${torch_python}")
endmacro()
