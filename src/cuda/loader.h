// Finding NVIDIA's libraries at run time, so that one build runs with and without them.
#pragma once

#include <string>
#include <string_view>

#include "base/shared_library.h"

namespace collectives::detail {

/// Like open_system_library(). Failing that, looks in CUDA's usual folders and then among pip's wheels.
SharedLibrary open_toolkit_library(const std::string& soname);

}  // namespace collectives::detail
