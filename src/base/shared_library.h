// Loading a library at run time, so that one build runs with and without it.
#pragma once

#include <string>

namespace collectives::detail {

/// Once opened it stays so: these libraries start threads and register exit handlers.
struct SharedLibrary {
  void* handle = nullptr;
  std::string path{};
  std::string version{};
  /// Why it cannot be used; empty if it can.
  std::string problem{};

  /// Null, and a problem, if the library lacks it.
  void* symbol(const char* name);
};

/// Takes the copy that the process has loaded, or the one that the dynamic linker finds.
SharedLibrary open_system_library(const std::string& soname);

}  // namespace collectives::detail

// Declares a member with the name and type of a library's function, and finds it in `library`. The name
// is expanded first, because headers map some names to versioned symbols.
#define COLLECTIVES_NAME_OF(function) #function
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name
#define COLLECTIVES_IMPORT(function) \
  decltype(&::function) function =   \
      reinterpret_cast<decltype(&::function)>(library.symbol(COLLECTIVES_NAME_OF(function)))
// NOLINTEND(bugprone-macro-parentheses)
