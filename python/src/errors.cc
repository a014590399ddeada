#include "errors.h"

#include <collectives/error.h>

namespace collectives::pytorch {

std::exception_ptr translate(const std::exception_ptr& error, const std::string& note) {
  if (!error) return nullptr;
  try {
    try {
      std::rethrow_exception(error);
    } catch (const Error& ours) {
      fail(ours.what(), note);
    }
  } catch (...) {
    return std::current_exception();
  }
}

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& theirs) {
    return theirs.what_without_backtrace();
  } catch (const std::exception& other) {
    return other.what();
  }
}

}  // namespace collectives::pytorch
