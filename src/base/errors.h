// Short ways to throw an Error.
#pragma once

#include <collectives/error.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cerrno>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

namespace collectives::detail {

template <class... Args>
[[noreturn]] void throw_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void throw_invalid(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

/// Throws ErrorCode::system: "cannot <action>: <what the error number means>".
[[noreturn]] void throw_errno(std::string_view action, int error_number = errno);

/// The what() of an exception of any type.
std::string message_of(const std::exception_ptr& error);

}  // namespace collectives::detail
