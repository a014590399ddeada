// Loading libcurl and libcrypto only for a download. Linked in, they and the 30 libraries under them added
// 5.5 ms to the 1.1 ms that an empty program takes to start, and every rank would pay that.
#pragma once

#include <dlfcn.h>

#include "base/errors.h"

namespace collectives::detail {

/// It stays loaded: these libraries register exit handlers.
class SystemLibrary {
 public:
  explicit SystemLibrary(const char* soname)
      : soname_(soname), handle_(::dlopen(soname, RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr)
      throw_error(ErrorCode::unavailable, "downloading needs {}: {}", soname, ::dlerror());
  }

  void* symbol(const char* name) const {
    void* const found = ::dlsym(handle_, name);
    if (found == nullptr) throw_error(ErrorCode::unavailable, "{} is too old: it lacks {}", soname_, name);
    return found;
  }

 private:
  const char* soname_;
  void* handle_;
};

}  // namespace collectives::detail

// A function of `library`, with the type that its header declares.
#define COLLECTIVES_FUNCTION_OF(library, name) reinterpret_cast<decltype(&::name)>((library).symbol(#name))
