#pragma once

#include <collectives/error.h>
#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

namespace collectives::detail {

/// Expects an Error whose message has all of `parts`.
inline void expect_refusal(const std::function<void()>& action, std::initializer_list<std::string_view> parts,
                           ErrorCode code = ErrorCode::invalid_argument) {
  try {
    action();
    ADD_FAILURE() << "no error about " << *std::prev(parts.end());
  } catch (const Error& error) {
    const std::string_view message = error.what();
    EXPECT_EQ(to_string(error.code()), to_string(code)) << message;
    for (const std::string_view part : parts) {
      if (message.find(part) == std::string_view::npos) ADD_FAILURE() << "no " << part << " in: " << message;
    }
  }
}

/// A bad input, and what the message must say.
struct BadInput {
  std::string_view input;
  std::string_view complaint;
};

}  // namespace collectives::detail
