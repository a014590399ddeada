#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace collectives {

enum class ErrorCode {
  invalid_argument,    ///< Refused before anything was sent. The group stays usable.
  contract_violation,  ///< The ranks made calls that do not match.
  timeout,             ///< A wait passed its deadline.
  peer_lost,           ///< A rank that the call needs died or left.
  aborted,             ///< A rank called abort().
  unavailable,         ///< A backend, a device or the store cannot be used here.
  system,              ///< The operating system or a library under us failed.
};

std::string_view to_string(ErrorCode code) noexcept;

/// The only exception that the library throws for its own failures.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::vector<int> culprits = {});

  ErrorCode code() const noexcept { return code_; }
  /// The world ranks at fault, ascending; empty if unknown.
  const std::vector<int>& culprits() const noexcept;

 private:
  ErrorCode code_;
  std::shared_ptr<const std::vector<int>> culprits_;  // shared, so that copying an Error cannot throw
};

}  // namespace collectives
