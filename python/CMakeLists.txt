# The extension module. The top folder adds this one for pip, and tests/python adds it to the checkout's build.

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
add_library(collectives_torch MODULE ${sources})
target_compile_features(collectives_torch PRIVATE cxx_std_20)
target_compile_options(collectives_torch PRIVATE
  -Wall -Wextra -Wshadow $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-subobject-linkage>
  $<$<BOOL:${COLLECTIVES_WERROR}>:-Werror>)
target_include_directories(collectives_torch SYSTEM PRIVATE ${torch_headers})

set(package "${CMAKE_CURRENT_BINARY_DIR}/collectives")
set_target_properties(collectives_torch PROPERTIES
  PREFIX "" OUTPUT_NAME _c10d SUFFIX "${torch_module_suffix}" LIBRARY_OUTPUT_DIRECTORY "${package}"
  CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  # PyTorch's headers take most of the time, so they are read once.
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map")

target_link_options(collectives_torch PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map")
target_link_libraries(collectives_torch PRIVATE collectives::collectives collectives::checkpoint ${torch_libraries})

# This check takes a stray declaration of Tensor in PyTorch's headers for one of ours. clang-tidy looks for its
# settings above the unity file.
file(CONFIGURE OUTPUT .clang-tidy CONTENT
     "InheritParentConfig: true\nChecks: -bugprone-forward-declaration-namespace\n")

file(CONFIGURE OUTPUT "${package}/torch-version.txt" CONTENT "${torch_version}")
if(collectives_builds_wheel)
  include(Wheel.cmake)
else()
  include(InPlace.cmake)
endif()
