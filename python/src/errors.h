// Failures reach Python as torch.distributed.DistBackendError.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <exception>
#include <string>

namespace collectives::pytorch {

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  C10_THROW_ERROR(DistBackendError, c10::str(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

/// Turns the library's Error into PyTorch's, with `note` after its text. Anything else stays as it is.
std::exception_ptr translate(const std::exception_ptr& error, const std::string& note);

/// Without PyTorch's backtrace.
std::string text_of(const std::exception_ptr& error);

}  // namespace collectives::pytorch
