#include "base/shared_library.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

namespace collectives::detail {

void* SharedLibrary::symbol(const char* name) {
  void* const found = handle == nullptr ? nullptr : ::dlsym(handle, name);
  if (found == nullptr && problem.empty()) problem = fmt::format("{} is too old: it lacks {}", path, name);
  return found;
}

SharedLibrary open_system_library(const std::string& soname) {
  SharedLibrary library{.handle = ::dlopen(soname.c_str(), RTLD_NOW | RTLD_LOCAL)};
  link_map* map = nullptr;
  if (library.handle == nullptr) {
    library.problem = ::dlerror();
  } else if (::dlinfo(library.handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) {
    library.path = map->l_name;
  }
  return library;
}

}  // namespace collectives::detail
